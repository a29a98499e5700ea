#pragma once

#include <stdexcept>

#include "tilewright/export.h"

namespace tilewright {

/// Base of everything that the library throws. An op that throws has written nothing.
class TILEWRIGHT_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A wrong shape, stride, device, index or option.
class TILEWRIGHT_API ValueError : public Error {
 public:
  using Error::Error;
};

/// A wrong dtype, or a missing tensor.
class TILEWRIGHT_API TypeError : public Error {
 public:
  using Error::Error;
};

}  // namespace tilewright
