// The passes of divergence.cpp, on tiles of tokens. Tokens that do not count are computed too, and
// their results replaced by zeros.
#include "cpu/tokens/divergence_per_lane.h"

#include "cpu/common/row_per_lane.h"
#include "cpu/tokens/divergence_terms.h"

namespace fastctc::cpu::FASTCTC_ISA {
namespace {

using Kind = DivergenceKind;

// From this width on, adjacent classes are faster in a row's own vectors.
constexpr int64_t kWideDivergence = 96;

// Up to kTile tokens. Lanes past the last repeat it.
struct Group {
  int64_t first;
  int count;

  FASTCTC_INLINE int vectors() const { return int(ceil_div(count, kLanes)); }
  FASTCTC_INLINE int lanes(int j) const { return min(kLanes, count - j * kLanes); }
  FASTCTC_INLINE int64_t token(int j, int i) const {
    return first + min(j * kLanes + i, count - 1);
  }
};

// Up to kStaged classes.
struct Span {
  int64_t first;
  int count;
};

template <class F>
void for_each_group(const Rows& x, int threads, F visit) {
  const int64_t tokens = x.batch * x.time;
  const bool is_large = tokens * x.width > kMinTaskElements / 4;
  parallel_for(ceil_div(tokens, kTile), is_large ? threads : 1, [&](int64_t tile, int) {
    visit(Group{tile * kTile, int(min<int64_t>(kTile, tokens - tile * kTile))});
  });
}

void scan(const Rows& rows, LogitTransform transform, Group group, DivergenceSummary* summary,
          Normaliser DivergenceSummary::* field) {
  LaneSums sums[kTileVectors];
  with_format(rows.dtype, [&](auto format) {
    const auto z = [=](Floats x) { return transform.value(x) * transform.factor() + 0.0f; };
    scan_tile(Tile<decltype(format)>(rows, group.first, group.count), z, nullptr, nullptr, sums);
  });
  for (int j = 0; j < group.vectors(); ++j) {
    const Floats log_sum = log1p(sums[j].others);
    for (int i = 0; i < group.lanes(j); ++i) {
      summary[group.token(j, i)].*field = {sums[j].top[i], log_sum[i]};
    }
  }
}

void read_values(const Rows& rows, LogitTransform transform, Group group, Span span, Staged& to) {
  with_format(rows.dtype, [&](auto format) {
    const Tile<decltype(format)> tile(rows, group.first, group.count);
    stage(tile, span.first, span.count, [](Floats x) { return x; }, to);
  });
  for (int v = 0; transform.changes_values() && v < span.count; ++v) {
    for (int j = 0; j < group.vectors(); ++j) to[v][j] = transform.value(to[v][j]);
  }
}

// Both models' values, as Softmaxes::classes takes them.
struct Values {
  Staged own, other;

  Values(const DivergenceRows& rows, Group group, Span span) {
    read_values(rows.x, students_transform(rows.options), group, span, own);
    read_values(rows.teacher, teachers_transform(rows.options), group, span, other);
    for (int v = 0; rows.options.kind == Kind::probabilities && v < span.count; ++v) {
      const float weight = rows.class_weight ? rows.class_weight[span.first + v] : 1.0f;
      for (int j = 0; j < group.vectors(); ++j) {
        other[v][j] = as_target(rows.options, other[v][j]) * weight;
      }
    }
  }
};

FASTCTC_INLINE Span span_from(const Rows& x, int64_t first) {
  return {first, int(min<int64_t>(kStaged, x.width - first))};
}

FASTCTC_INLINE Softmaxes softmaxes_of(const DivergenceRows& rows, const DivergenceSummary* summary,
                                      Group group, int j) {
  return {rows.options, [&](int i) -> const auto& { return summary[group.token(j, i)]; }};
}

template <Kind kKind>
void write_sums(const DivergenceRows& rows, Group group, DivergenceSummary* summary) {
  struct {
    Doubles loss, drift, pull_at_top, pull_below;
  } totals[kTileVectors] = {};
  for (int64_t first = 0; first < rows.x.width; first += kStaged) {
    const Span span = span_from(rows.x, first);
    const Values values(rows, group, span);
    for (int j = 0; j < group.vectors(); ++j) {
      const Softmaxes softmaxes = softmaxes_of(rows, summary, group, j);
      BlockSums block{};
      for (int v = 0; v < span.count; ++v) {
        block.add(softmaxes.classes<kKind>(values.own[v][j], values.other[v][j]));
      }
      totals[j].loss += __builtin_convertvector(block.loss, Doubles);
      totals[j].drift += __builtin_convertvector(block.drift, Doubles);
      totals[j].pull_at_top += __builtin_convertvector(block.pull_at_top, Doubles);
      totals[j].pull_below += __builtin_convertvector(block.pull_below, Doubles);
    }
  }
  for (int j = 0; j < group.vectors(); ++j) {
    for (int i = 0; i < group.lanes(j); ++i) {
      DivergenceSummary& own = summary[group.token(j, i)];
      own.loss = float(totals[j].loss[i]);
      own.drift = float(totals[j].drift[i]);
      own.pull = float(totals[j].pull_at_top[i] + totals[j].pull_below[i]);
      own.pull_below = float(totals[j].pull_below[i]);
    }
  }
}

void write_values(const Rows& rows, Group group, Span span, const Staged& values) {
  with_format(rows.dtype, [&](auto format) {
    const Tile<decltype(format)> tile(rows, group.first, group.count);
    for (int j = 0; j < tile.vectors; ++j) {
      int v = 0;
      for (; tile.stride == 1 && v + kLanes <= span.count; v += kLanes) {
        Floats square[kLanes];
        for (int i = 0; i < kLanes; ++i) square[i] = values[v + i][j];
        transpose(square);
        for (int i = 0; i < group.lanes(j); ++i) {
          tile.row(j * kLanes + i).write(span.first + v, square[i]);
        }
      }
      for (; v < span.count; ++v) tile.write(j, span.first + v, values[v][j]);
    }
  });
}

template <Kind kKind>
void write_gradient(const DivergenceGradientParams& p, Group group) {
  const DivergenceRows& rows = p.rows;
  for (int64_t first = 0; first < rows.x.width; first += kStaged) {
    const Span span = span_from(rows.x, first);
    Values values(rows, group, span);
    for (int j = 0; j < group.vectors(); ++j) {
      const Softmaxes softmaxes = softmaxes_of(rows, p.summary, group, j);
      const GradientTerms terms(p, [=](int i) { return group.token(j, i); });
      const Ints counts = generate<Ints>([&](int i) {
        const int64_t token = group.token(j, i);
        return -int32_t(p.factor[token] != 0 && (!rows.live || rows.live[token]));
      });
      for (int v = 0; v < span.count; ++v) {
        const Classes classes = softmaxes.classes<kKind>(values.own[v][j], values.other[v][j]);
        values.own[v][j] = counts ? terms.gradient(classes, splat(int32_t(first + v))) : Floats{};
      }
    }
    write_values(p.grad, group, span, values.own);
  }
}

}  // namespace

bool divergence_takes_row_per_lane(const Rows& x) {
  return takes_row_per_lane(x) && (x.width < kWideDivergence || x.stride_v != 1);
}

void divergence_per_lane(const DivergenceParams& p, int threads) {
  const DivergenceRows& rows = p.rows;
  const DivergenceOptions& options = rows.options;
  const bool has_logits = options.kind != Kind::probabilities;
  for_each_group(rows.x, threads, [&](Group group) {
    if (p.with_scan) {
      scan(rows.x, students_transform(options), group, p.summary, &DivergenceSummary::student);
    }
    if (p.with_scan && has_logits) {
      scan(rows.teacher, teachers_transform(options), group, p.summary,
           &DivergenceSummary::teacher);
    }
    if (p.with_sums) {
      with_kind(options.kind,
                [&](auto kind) { write_sums<decltype(kind)::value>(rows, group, p.summary); });
    }
    for (int64_t token = group.first; token < group.first + group.count; ++token) {
      DivergenceSummary& own = p.summary[token];
      const bool is_live = !rows.live || rows.live[token];
      if (p.with_scan && !is_live) own.student = {};
      if (p.with_scan && !(is_live && has_logits)) own.teacher = {};
      if (p.with_sums && !is_live) own.loss = own.drift = own.pull = own.pull_below = 0;
    }
  });
}

void divergence_gradient_per_lane(const DivergenceGradientParams& p, int threads) {
  for_each_group(p.rows.x, threads, [&](Group group) {
    with_kind(p.rows.options.kind,
              [&](auto kind) { write_gradient<decltype(kind)::value>(p, group); });
  });
}

}  // namespace fastctc::cpu::FASTCTC_ISA
