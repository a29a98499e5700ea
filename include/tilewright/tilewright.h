#pragma once

#include "tilewright/activation.h"
#include "tilewright/attention.h"
#include "tilewright/gather.h"
#include "tilewright/kv_cache.h"
#include "tilewright/latent_cache.h"
#include "tilewright/linear.h"
#include "tilewright/norm.h"
#include "tilewright/quantize.h"
#include "tilewright/quantized_linear.h"
#include "tilewright/rotary.h"
#include "tilewright/runtime.h"
#include "tilewright/sampling.h"
