// The constants of the hash in fastctc/_primitives/dropout.py.
#pragma once

#include <cstdint>

namespace fastctc {

constexpr uint32_t kMixFirst = 0x85ebca6b, kMixSecond = 0xc2b2ae35, kFrameStep = 0x9e3779b9;
constexpr int kDrawBits = 24;

}  // namespace fastctc
