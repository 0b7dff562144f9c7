#include "layers/loss.h"

#include <cmath>

#include "gemm/sm90/planner.h"

namespace xops {
namespace {

using gemm::Gemm;
using rowwise::LossChunk;
using rowwise::Reduction;

// A few roundings of a running total stay within the accuracy rule, and spare an fp32 copy of it.
constexpr int64_t kMostNarrowChunks = 4;
// Lifts the probabilities of a large vocabulary into fp16's normal range.
constexpr float kHalfLift = 1 << 15;
// Each chunk makes a pass over the weight and its gradient, and a short chunk cannot hide that. So
// a larger vocabulary than this gets more memory, and not shorter chunks.
constexpr int64_t kMostCountedWords = 200'000, kMostCountedFrozenWords = 800'000;

// As many slots as the workspace has room for, in equal chunks.
int64_t chunk_slots(const Queue& queue, const Loss& loss, bool stores_logits) {
  const int64_t t = loss.x.rows, d = loss.x.cols, v = loss.weight.rows, size = size_of(queue.dtype);
  if (loss.dlogits) return t;
  const int copies =
      stores_logits + (queue.backend.copies_biased_result && loss.bias && padded(v) != v);
  const int64_t words = std::min(v, loss.dweight ? kMostCountedWords : kMostCountedFrozenWords);
  const int64_t partial_bytes = words / 16 + (loss.statistics ? words / 8 : 0);
  const int64_t slot_bytes = copies * size * padded(words) + partial_bytes + (size + 4) * padded(d);
  const int64_t most = std::clamp<int64_t>(loss.workspace / slot_bytes, 1, gemm::kMaxExtent);
  return most < 256 ? std::min(t, most) : chunk_length(t, most / 256 * 256);
}

// Fills the chunk's losses and, for a gradient, its logits' matrix and scales.
void through_softmax(Queue& queue, LossChunk& c, const Matrix& weight, bool fused) {
  const int size = c.in_use.size;
  const bool is_kept = bool(c.logits);
  if (!is_kept) {
    c.x = queue.scratch(size, weight.cols);
    if (c.wants_gradient || !fused) c.logits = queue.scratch(size, weight.rows);
  }
  c.labels = queue.array<int>(size);
  if (fused) c.label_logits = queue.array<float>(size);
  if (fused && c.upstream.are_tilted()) c.tilts = queue.array<Tilt>(size);
  if (c.wants_gradient) {
    c.scales = queue.array<float>(size);
    c.narrow_scales = queue.scratch(1, size);
    c.granule = queue.backend.k_granule && !is_kept ? queue.backend.k_granule : size;
  }
  queue.launch(rowwise::gather_tokens, c);
  Gemm logits{.name = "the logits",
              .terms = {{c.x, weight}},
              .extent = {c.in_use},
              .bias = c.bias,
              .out = c.logits};
  SoftmaxTiles tiles;
  if (fused)
    logits.softmax = {c.map, c.labels, c.label_logits, c.tilts, bool(c.tokens.statistics), &tiles};
  queue.run(logits);
  fused ? queue.launch(rowwise::finish_exponentials, c, tiles)
        : queue.launch(rowwise::finish_logits, c);
}

}  // namespace

void loss_weight_gradient(Queue& queue, const Matrix& dlogits, const Matrix& rows,
                          const RowsInUse& in_use, const Matrix& total) {
  queue.run({.name = "the head's gradient",
             .terms = {{dlogits.t(), rows.t()}},
             .extent = {in_use, true},
             .out = total,
             .accumulate = in_use.first > 0});
}

void compute_loss(Queue& queue, const Loss& loss) {
  const int64_t t = loss.x.rows, v = loss.weight.rows;
  const bool wants_gradient = loss.dx || loss.dweight || loss.dbias || loss.dlogits;
  const bool half = queue.dtype == DType::kFloat16;
  const bool reduces = loss.reduction != Reduction::kNone,
             mean = loss.reduction == Reduction::kMean;
  // The epilogue's exponentials need bf16's range, and cannot take in the smoothing's constant.
  const bool fused =
      loss.smoothing == 0 && !(half && wants_gradient) &&
      queue.backend.supports({gemm::Part::kDynamicExtent, gemm::Part::kSoftmax}, queue.dtype);
  const bool lifted = half && reduces && wants_gradient;
  const int64_t length = chunk_slots(queue, loss, wants_gradient || !fused);

  const auto running_total = [&](const Matrix& result) {
    const bool is_exact =
        !result || result.dtype == DType::kFloat32 || t <= kMostNarrowChunks * length;
    return is_exact ? result : queue.dense_scratch(v, result.cols, DType::kFloat32);
  };
  const Matrix dweight = running_total(loss.dweight), dbias = running_total(loss.dbias.t());

  int* const slots = queue.array<int>(t + 1);
  const rowwise::Tokens tokens{.count = int(t),
                               .targets = loss.targets,
                               .in_slot = slots,
                               .labelled = loss.rows_in_use ? loss.rows_in_use : slots + t,
                               .losses = reduces ? queue.array<float>(t) : loss.loss,
                               .statistics = loss.statistics};
  const LossChunk common{
      .tokens = tokens,
      .all_x = loss.x,
      .weight = loss.weight,
      .bias = loss.bias,
      .map = loss.map,
      .smoothing = loss.smoothing,
      .upstream = loss.upstream,
      .multiplier = lifted ? kHalfLift / std::max<float>(1e-20, std::abs(loss.map.scale)) : 1,
      .mean = mean && !lifted,
      .x = loss.rows,
      .logits = loss.dlogits,
      .wants_gradient = wants_gradient};
  queue.launch(rowwise::sort_tokens, tokens, loss.ignore_index, v);

  const Matrix weight = queue.operand(loss.weight);
  queue.in_chunks(t, length, [&](const Chunk& chunk) {
    LossChunk c = common;
    c.in_use = {tokens.labelled, int(chunk.first), int(chunk.count)};
    through_softmax(queue, c, weight, fused);
    if (loss.dx) {
      const Matrix rows = queue.scratch(chunk.count, loss.x.cols, DType::kFloat32);
      queue.run(
          {.name = "dx", .terms = {{c.logits, weight.t()}}, .extent = {c.in_use}, .out = rows});
      queue.launch(rowwise::scatter_tokens, c, rows, loss.dx);
    }
    if (dweight) loss_weight_gradient(queue, c.logits, c.x, c.in_use, dweight);
    if (dbias) loss_weight_gradient(queue, c.logits, c.narrow_scales.t(), c.in_use, dbias);
  });
  if (dweight.data != loss.dweight.data) queue.copy(dweight, loss.dweight);
  if (dbias.data != loss.dbias.data) queue.copy(dbias, loss.dbias.t());
  queue.launch(rowwise::total_loss,
               rowwise::TotalArgs{tokens, mean, lifted ? 1 / common.multiplier : 0,
                                  reduces ? loss.loss : nullptr, loss.factor});
}

}  // namespace xops
