// CTC's reduction by itself, where there is no posterior kernel to take it along.
#include "cuda/common/launch.cuh"
#include "cuda/ctc/reduce.cuh"

namespace fastctc::cuda {
namespace {

struct Params : CtcForwardParams {
  CtcColumns labels;
  const double* nll;
};

__global__ void __launch_bounds__(kWarp) reduce_kernel(const Params p) {
  reduce(p, p.labels, p.nll);
}

}  // namespace

void ctc_reduce(const CtcForwardParams& p, const CtcLatticeParams& lattice, Queue queue) {
  launch("reduction", reduce_kernel, {1, kWarp}, queue, Params{p, lattice.labels, lattice.nll});
}

}  // namespace fastctc::cuda
