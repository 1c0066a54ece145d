// CTC's forward pass in one call: on small inputs, calls from Python cost more than the kernels.
#include <vector>

#include "cpu/kernels.h"

namespace fastctc::cpu {

// The frames times labels of a lattice that takes a tenth of a second or so.
constexpr double kManyCells = 1 << 27;

bool ctc_forward(const Kernels& kernels, const CtcForwardParams& p, int threads,
                 const std::function<void*(int64_t)>& allocate, Interruptible run) {
  const int64_t batch = p.x.batch;
  std::vector<int32_t> sizes(batch), places(batch * (p.longest + 1));
  std::vector<double> nll(batch);
  const CtcColumns labels{p.frames,      sizes.data(),  p.columns,
                          places.data(), p.max_columns, p.longest};

  const bool valid = ctc_labels(p, labels);
  CtcLatticeParams lattice{p.x, labels, p.stats, nll.data(), p.posterior, nullptr};
  void* scratch = allocate(kernels.ctc_lattice_scratch(lattice, threads));
  const auto sweep = [&](const bool* stop) {
    lattice.stop = stop;
    kernels.ctc_lattice(lattice, scratch, threads);
  };
  const bool never = false;
  // A frame costs about as much as 32 labels do.
  double(batch) * p.x.time*(p.longest + 32) < kManyCells ? sweep(&never) : run(sweep);
  ctc_reduce(p, nll.data(), sizes.data());
  return valid;
}

}  // namespace fastctc::cpu
