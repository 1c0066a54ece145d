// CTC's forward pass in one call: on small inputs, calls from Python cost more than the kernels.
#include <vector>

#include "cpu/kernels.h"

namespace fastctc::cpu {

bool ctc_forward(const Kernels& kernels, const CtcForwardParams& p, int threads,
                 const std::function<void*(int64_t)>& allocate) {
  const int64_t batch = p.x.batch;
  std::vector<int32_t> sizes(batch), places(batch * (p.longest + 1));
  std::vector<double> nll(batch);
  const CtcLabels labels{p.frames,      sizes.data(),  p.columns,
                         places.data(), p.max_columns, p.longest};

  const bool valid = ctc_labels(p, labels);
  const CtcLatticeParams lattice{p.x, labels, p.stats, nll.data(), p.posterior};
  kernels.ctc_lattice(lattice, allocate(kernels.ctc_lattice_scratch(lattice, threads)), threads);
  ctc_reduce(p, nll.data(), sizes.data());
  return valid;
}

}  // namespace fastctc::cpu
