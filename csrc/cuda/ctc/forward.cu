// CTC's forward pass: all of its launches, from one call and one scratch allocation.
#include "cuda/common/launch.cuh"

namespace fastctc::cuda {

void ctc_forward(const CtcForwardParams& p, int segment_frames, Queue queue,
                 const std::function<void*(int64_t)>& allocate) {
  CtcLatticeParams lattice{
      p.x,         {nullptr, nullptr, p.columns, nullptr, p.max_columns, p.longest},
      p.stats,     nullptr,
      p.posterior, nullptr};
  Arena arena{0};
  const auto lay_out = [&] {
    lattice.labels.frames = arena.take<int32_t>(p.x.batch);
    lattice.labels.sizes = arena.take<int32_t>(p.x.batch);
    lattice.labels.places = arena.take<int32_t>(p.x.batch * kPlanes * (p.longest + 1));
    lattice.nll = arena.take<double>(p.x.batch);
    return LatticeScratch(lattice, segment_frames, arena);
  };
  lay_out();
  arena = {reinterpret_cast<uintptr_t>(allocate(arena.used))};
  const LatticeScratch scratch = lay_out();

  ctc_labels(p, lattice.labels, queue);
  // Without samples there is no memory to point to, and the call is made to load the kernels.
  if (p.stats || p.x.batch == 0) row_stats({p.x, lattice.labels.frames, p.stats}, queue);
  ctc_lattice(p, lattice, scratch, queue);
  if (!p.posterior) ctc_reduce(p, lattice, queue);
}

}  // namespace fastctc::cuda
