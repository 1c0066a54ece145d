// The conv primitive. With d the upstream gradient after dropout, and dy = d act(gate)
// output_act'(y):
//
//   y[t]  = bias + sum over k of w[k] n[t + k - left]     grad gate = d output_act(y) act'(gate)
//   dn[t] = sum over k of w[K - 1 - k] dy[t + k - right]  grad bias = sum over t of dy[t]
//   dw[k] = sum over t of dy[t] n[t + k - left]
//
// All three sums are one correlation, K multiply-adds to an element. The residual is 1 more in
// w[left], unless the input is gated. A task takes a strip of channels through a range of frames,
// in pieces that each lie in one sample or document. This file plans the tasks and adds their sums.
#include "cpu/common/parallel.h"
#include "cpu/conv/norm.h"
#include "cpu/conv/task.h"
#include "cpu/instruction_set.h"

namespace fastctc::cpu::FASTCTC_ISA {
namespace {

struct ForwardScratch {
  int64_t stride;
  char* workspaces;
  NormScratch norm;

  ForwardScratch(const ConvParams& p, int threads, Arena& arena)
      : stride(Workspace::bytes(p, nullptr)),
        workspaces(arena.take<char>(threads * stride)),
        norm(p.x, p.stats ? threads : 0, false, arena) {}
};

struct BackwardScratch {
  int64_t stride, lines;
  char* workspaces;
  Line* sums;  // (strips, groups, lines)
  Rows dn;     // null if nothing needs it
  bool through_norm;
  NormScratch norm;

  BackwardScratch(const ConvBackwardParams& p, const Plan& plan, int threads, Arena& arena)
      : stride(Workspace::bytes(p.conv, &p.upstream)),
        lines(1 + round_up(p.conv.taps, kRun)),
        workspaces(arena.take<char>(threads * stride)),
        sums(arena.take<Line>(plan.groups * plan.strips * lines)),
        dn(p.grad_x),
        through_norm(p.conv.norm_weight.data &&
                     (p.grad_x.data || p.grad_norm_weight.data || p.grad_norm_bias.data)),
        norm(p.conv.x, through_norm ? threads : 0, true, arena) {
    // On its way through the norm dn stays in float32, so that x's gradient is rounded only once.
    if (!through_norm || (dn.data && dn.dtype == Dtype::float32)) return;
    const Rows& x = p.conv.x;
    float* data = arena.take<float>(x.batch * x.time * x.width);
    dn = {data, Dtype::float32, x.batch, x.time, x.width, x.time * x.width, x.width, 1};
  }
};

Arena aligned_arena(void* scratch) {
  return {uintptr_t(round_up(reinterpret_cast<int64_t>(scratch), Arena::kAlignment))};
}

Arena workspace_of(char* workspaces, int64_t stride, int thread) {
  return {reinterpret_cast<uintptr_t>(workspaces + thread * stride)};
}

// For a result whose rows may have those of another between them.
void ask_for_span(const Rows& rows) {
  if (!rows.data) return;
  const int64_t span = (rows.batch - 1) * rows.stride_b + (rows.time - 1) * rows.stride_t;
  ask_for_huge_pages(Rows{rows.data, rows.dtype, 1, 1, span + rows.width, 0, 0, 1});
}

}  // namespace

int64_t conv_forward_scratch(const ConvForwardParams& p, int threads) {
  Arena arena{0};
  ForwardScratch(p.conv, threads_for(p.conv.x, threads), arena);
  return arena.used + Arena::kAlignment;
}

void conv_forward(const ConvForwardParams& params, void* memory, int threads) {
  const ConvParams& p = params.conv;
  for (int64_t b = 0; p.lengths && b < p.x.batch; ++b) params.lengths_copy[b] = p.lengths[b];
  if (p.x.width == 0) return;
  threads = threads_for(p.x, threads);
  Arena arena = aligned_arena(memory);
  const ForwardScratch scratch(p, threads, arena);
  const Plan plan(p.x, threads);
  ask_for_span(params.out);

  if (p.stats) norm_stats(p, scratch.norm, threads);
  parallel_for(plan.strips * plan.groups, threads, [&](int64_t i, int thread) {
    const Task task(p, i / plan.groups, nullptr,
                    workspace_of(scratch.workspaces, scratch.stride, thread));
    const auto forward = is_narrow(p)  ? narrow_forward
                         : is_short(p) ? short_forward
                                       : tiles_forward;
    task.for_each_piece(
        plan, i % plan.groups, [&](const Piece& piece) { forward(task, params.out, piece); },
        [&](int64_t b, int64_t t) { task.strip.clear(params.out, b, t); });
  });
}

int64_t conv_backward_scratch(const ConvBackwardParams& p, int threads) {
  if (p.conv.x.width == 0) return 0;
  threads = threads_for(p.conv.x, threads);
  Arena arena{0};
  BackwardScratch(p, Plan(p.conv.x, threads), threads, arena);
  return arena.used + Arena::kAlignment;
}

void conv_backward(const ConvBackwardParams& p, void* memory, int threads) {
  const Rows& x = p.conv.x;
  if (x.width == 0) return;
  threads = threads_for(x, threads);
  const Plan plan(x, threads);
  Arena arena = aligned_arena(memory);
  const BackwardScratch scratch(p, plan, threads, arena);
  ask_for_span(p.grad_x), ask_for_span(p.grad_gate), ask_for_span(scratch.dn);
  ask_for_span(p.grad_input_gate);
  const auto backward = is_narrow(p.conv)  ? narrow_backward
                        : is_short(p.conv) ? short_backward
                                           : tiles_backward;

  parallel_for(plan.strips * plan.groups, threads, [&](int64_t i, int thread) {
    const Task task(p.conv, i / plan.groups, &p.upstream,
                    workspace_of(scratch.workspaces, scratch.stride, thread));
    Line* sums = scratch.sums + i * scratch.lines;
    __builtin_memset(sums, 0, scratch.lines * sizeof(Line));
    const auto clear = [&](int64_t b, int64_t t) {
      task.strip.clear(p.grad_x, b, t);
      task.strip.clear(p.grad_gate, b, t);
      task.strip.clear(p.grad_input_gate, b, t);
    };
    const auto visit = [&](const Piece& piece) {
      backward(task, p, scratch.dn, sums, piece);
      for (int64_t t = max(piece.first, piece.stop); t < piece.end; ++t) clear(piece.b, t);
    };
    task.for_each_piece(plan, i % plan.groups, visit, clear);
  });
  if (scratch.through_norm) norm_backward(p, scratch.dn, scratch.norm, threads);
  if (!p.grad_weight.data && !p.grad_bias.data) return;

  const bool reversed = backward == tiles_backward && tiles_reverse_taps(p);
  parallel_for(plan.strips, threads, [&](int64_t i, int) {
    const Channels strip{i * kStrip, min<int64_t>(kStrip, x.width - i * kStrip)};
    const Line* sums = scratch.sums + i * plan.groups * scratch.lines;
    for (int line = 0; line <= p.conv.taps; ++line) {
      Line total;
      for (int c = 0; c < strip.count; c += kLanes) {
        Floats sum{};
        for (int64_t group = 0; group < plan.groups; ++group) {
          sum += load<Floats>(sums[group * scratch.lines + line] + c);
        }
        store(total + c, sum);
      }
      if (line == 0) strip.write(p.grad_bias, total);
      if (line > 0)
        strip.write(p.grad_weight, total, p.conv.taps, reversed ? p.conv.taps - line : line - 1);
    }
  });
}

}  // namespace fastctc::cpu::FASTCTC_ISA
