#pragma once

#include <opkiln/op.h>

#include <cmath>
#include <cstring>

using opkiln::In, opkiln::Optional, opkiln::Out;

#define BIAS_ACT_RULE "bias_act(x[*, d], bias[d]=None, act='gelu') -> y[*, d]"

enum class Activation { relu, gelu, silu };

// A string is in the host's memory, so it is read there.
inline Activation activation_named(const char *name) {
  if (!std::strcmp(name, "relu")) return Activation::relu;
  if (!std::strcmp(name, "gelu")) return Activation::gelu;
  OPKILN_CHECK(!std::strcmp(name, "silu"), "act is '", name, "', but must be 'relu', 'gelu' or 'silu'");
  return Activation::silu;
}

OPKILN_ANYWHERE inline float activate(Activation activation, float x) {
  if (activation == Activation::relu) return x < 0 ? 0 : x;
  return activation == Activation::gelu ? x / 2 * (1 + erff(x * 0.70710678f)) : x / (1 + expf(-x));
}
