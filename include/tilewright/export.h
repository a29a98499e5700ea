#pragma once

/// Marks a symbol that the shared library exports; everything else is hidden.
#define TILEWRIGHT_API __attribute__((visibility("default")))
