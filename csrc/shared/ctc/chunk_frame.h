// What the C++ and CUDA C++ kernels of a CTC head's chunk do once for each frame.
#pragma once

#include "shared/common/scalar.h"
#include "shared/ctc/params.h"

namespace fastctc {

struct Frame {
  int64_t index, sample;  // b * T + t, and b
  bool counts;
  float scale;
  float g;  // the factor of its gradient

  FASTCTC_SCALAR Frame(const CtcChunkParams& p, int64_t row)
      : index(p.rows ? p.rows[row] : p.first_row + row),
        sample(index / p.time),
        scale(p.scale[sample]) {
    const float upstream = p.upstream.data ? p.upstream.data[sample * p.upstream.stride] : 1.0f;
    counts = index - sample * p.time < p.frames[sample] && upstream != 0;
    g = counts && scale != 0 ? scale * upstream : 0.0f;
  }

  // Takes the sum over its row. NaN there comes out even if the lattice dropped the sample.
  FASTCTC_SCALAR void see(float sum) { g = counts && sum != sum ? NAN : g; }

  // What the classes outside its label columns add to the loss, if they add `more` to the
  // log-sum-exp. A scale of NaN goes with a loss that is infinite or NaN already.
  FASTCTC_SCALAR float excess(float sum, float more) const {
    if (counts && sum != sum) return NAN;
    return counts && fabsf(scale) > 0 ? scale * more : 0.0f;
  }
};

}  // namespace fastctc
