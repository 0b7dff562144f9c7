#include "gemm/problem.h"

namespace xops::gemm {
namespace {

const char* name_of(Part part) {
  // clang-format off
  switch (part) {
    case Part::kMoreTerms: return "several terms";
    case Part::kLora: return "a LoRA term";
    case Part::kLoraDropout: return "dropout on that term";
    case Part::kDropout: return "dropout on A";
    case Part::kDynamicExtent: return "a dynamic extent";
    case Part::kGroups: return "groups of rows";
    case Part::kGather: return "gathered rows";
    case Part::kOperandSums: return "the sums of A's rows";
    case Part::kBias: return "a bias";
    case Part::kResidual: return "a residual";
    case Part::kGate: return "a gate";
    case Part::kGateGrad: return "a gate's gradient";
    case Part::kSilu: return "SiLU";
    case Part::kGelu: return "GELU";
    case Part::kGeluTanh: return "GELU's approximation by tanh";
    case Part::kSoftmax: return "a softmax";
    case Part::kStatistics: return "its statistics";
    case Part::kTilt: return "its tilt";
    case Part::kFloatResult: return "a result in float32";
    case Part::kAccumulate: return "accumulation";
    case Part::kAccumulateIn16Bits: return "accumulation in 16 bits";
    case Part::kMalformed: return "operands or parts that do not fit together";
  }
  // clang-format on
  __builtin_unreachable();
}

Part part_of(Activation activation) {
  switch (activation) {
    case Activation::kSilu:
      return Part::kSilu;
    case Activation::kGelu:
      return Part::kGelu;
    case Activation::kGeluTanh:
      return Part::kGeluTanh;
  }
  return Part::kMalformed;
}

bool sums_columns(const GateGrad& part) { return part.column_sums[0] || part.column_sums[1]; }

bool is_well_formed(const Gemm& g) {
  const Term& first = g.terms[0];
  const auto is_typed = [&](const Matrix& m) { return !m || m.dtype == g.dtype(); };
  const auto fits = [&](const Term& t) {
    return !t.a || (t.b && is_typed(t.a) && is_typed(t.b) && is_typed(t.up_b) &&
                    bool(t.up_b) == g.gate.has_value() && t.a.cols == t.b.cols &&
                    (!(t.a.dropout || t.a.sources) || &t == &first) && !t.b.sources &&
                    !t.b.dropout && !t.up_b.dropout);
  };
  const auto is_result = [&](const Matrix& m) { return is_typed(m) || m.dtype == DType::kFloat32; };
  const bool is_alone = !g.terms[1].a && !g.terms[2].a && !g.lora.a;
  return first.a && fits(first) && fits(g.terms[1]) && fits(g.terms[2]) && fits(g.lora) &&
         is_typed(g.bias) && is_typed(g.residual) && is_result(g.out) && is_result(g.a_sums) &&
         (is_alone || !(first.a.dropout || first.a.sources || g.a_sums)) &&
         !(g.accumulate && (g.bias || g.residual)) &&
         (!g.grouping.is_k || (is_alone && !g.bias && !g.gate && !g.gate_grad)) &&
         (!g.gate_grad || !(g.grouping ? sums_columns(*g.gate_grad) : bool(g.gate_grad->scores)));
}

}  // namespace

Parts parts_of(const Gemm& g) {
  const bool in_float = g.out.rows > 0 && g.out.dtype == DType::kFloat32;
  Parts parts;
  parts.add(Part::kMoreTerms, g.terms[1].a || g.terms[2].a);
  parts.add(Part::kLora, bool(g.lora.a));
  parts.add(Part::kLoraDropout, bool(g.lora.masks));
  parts.add(Part::kDropout, bool(g.terms[0].a.dropout));
  parts.add(Part::kDynamicExtent, bool(g.extent));
  parts.add(Part::kGroups, bool(g.grouping));
  parts.add(Part::kGather, g.terms[0].a.sources);
  parts.add(Part::kOperandSums, bool(g.a_sums));
  parts.add(Part::kBias, bool(g.bias));
  parts.add(Part::kResidual, bool(g.residual));
  parts.add(Part::kGate, g.gate.has_value());
  parts.add(Part::kGateGrad, g.gate_grad.has_value());
  if (g.gate) parts.add(part_of(g.gate->activation));
  if (g.gate_grad) parts.add(part_of(g.gate_grad->activation));
  parts.add(Part::kSoftmax, g.softmax.has_value());
  parts.add(Part::kStatistics, g.softmax && g.softmax->with_statistics);
  parts.add(Part::kTilt, g.softmax && g.softmax->tilts);
  parts.add(Part::kFloatResult, in_float && g.dtype() != DType::kFloat32);
  parts.add(in_float ? Part::kAccumulate : Part::kAccumulateIn16Bits, g.accumulate);
  parts.add(Part::kMalformed, !is_well_formed(g));
  return parts;
}

std::string describe(const Gemm& gemm) {
  std::string text = std::string("the product for ") + gemm.name + " in " + name_of(gemm.dtype());
  const Parts parts = parts_of(gemm);
  for (int i = 0, count = 0; i <= int(Part::kMalformed); ++i) {
    if (parts.has(Part(i))) text.append(count++ ? ", " : ", with ").append(name_of(Part(i)));
  }
  return text;
}

}  // namespace xops::gemm
