// The Python module: build information, the choice of tier and the planner, none of which needs a
// GPU. Loading it also registers the CUDA kernels of csrc/ops with PyTorch's dispatcher.
#include <cuda_runtime_api.h>
#include <cutlass/version.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/headeronly/version.h>

#include <map>
#include <string>
#include <vector>

#include "gemm/sm90/cost.h"
#include "layers/explain.h"
#include "ops/tier.h"

namespace py = pybind11;
using namespace py::literals;

namespace xops {
namespace {

std::map<std::string, std::string> build_info() {
  const auto version = [](int major, int minor) {
    return std::to_string(major) + "." + std::to_string(minor);
  };
  return {{"CUDA", version(CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10)},
          {"CUTLASS", version(CUTLASS_MAJOR, CUTLASS_MINOR)},
          {"torch", version(TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR)}};
}

void bind_tiers(py::module_& m) {
  py::enum_<Tier>(m, "Tier")
      .value("hopper", Tier::kHopper)
      .value("portable", Tier::kPortable)
      .value("reference", Tier::kReference);
  py::enum_<DType>(m, "DType")
      .value("bfloat16", DType::kBFloat16)
      .value("float16", DType::kFloat16)
      .value("float32", DType::kFloat32);
  m.def("choose_tier", [](int capability, std::optional<DType> dtype) {
    const TierChoice choice = choose_tier(capability, dtype);
    return std::pair(choice.tier, choice.reason);
  });
  m.def("limit_tier", limit_tier);
  m.def("calls_on", calls_on);
}

void bind_planner(py::module_& m) {
  using namespace gemm;
  py::enum_<Kind>(m, "Kind")
      .value("linear", Kind::kLinear)
      .value("gate_up", Kind::kGateUp)
      .value("gate_up_grad", Kind::kGateUpGrad)
      .value("dynamic", Kind::kDynamic)
      .value("softmax", Kind::kSoftmax)
      .value("grouped_linear", Kind::kGroupedLinear)
      .value("grouped_gate_up", Kind::kGroupedGateUp)
      .value("grouped_gate_up_grad", Kind::kGroupedGateUpGrad);
  py::enum_<Multicast>(m, "Multicast")
      .value("none", Multicast::kNone)
      .value("a", Multicast::kA)
      .value("b", Multicast::kB);
  py::enum_<Masking>(m, "Masking")
      .value("none", Masking::kNone)
      .value("operand", Masking::kOperand)
      .value("term", Masking::kTerm);
  py::class_<Tile>(m, "Tile")
      .def_readonly("m", &Tile::m)
      .def_readonly("n", &Tile::n)
      .def_readonly("pingpong", &Tile::pingpong)
      .def_readonly("masking", &Tile::masking);
  py::class_<Shape>(m, "Shape")
      .def(py::init([](int64_t m, int64_t n, int64_t k, int terms, bool transposed_b,
                       bool float_out, int groups) {
             return Shape{.m = m,
                          .n = n,
                          .k_blocks = terms * ceil_div(k, kTileK),
                          .transposed_b = transposed_b,
                          .float_out = float_out,
                          .groups = groups};
           }),
           "m"_a, "n"_a, "k"_a, "terms"_a = 1, "transposed_b"_a = false, "float_out"_a = false,
           "groups"_a = 0);
  py::class_<Grid>(m, "Grid")
      .def_readonly("splits", &Grid::splits)
      .def_readonly("multicast", &Grid::multicast);
  py::class_<Plan>(m, "Plan")
      .def_readonly("tile", &Plan::tile)
      .def_readonly("blocks", &Plan::blocks)
      .def_readonly("microseconds", &Plan::microseconds)
      .def_property_readonly("grids",
                             [](const Plan& p) {
                               return std::vector(p.schedule.grids,
                                                  p.schedule.grids + p.schedule.problem_count);
                             })
      .def("tiles_of", [](const Plan& p, int block) {
        std::vector<std::tuple<int, int, int, int, int>> found;
        p.schedule.for_each_tile(block, [&](const TileIndex& t) {
          found.emplace_back(t.problem, t.m, t.n, t.k_begin, t.k_end);
        });
        return found;
      });
  m.def("tiles", [](Kind kind) { return std::vector(tiles(kind).begin(), tiles(kind).end()); });
  m.def("plan", [](Kind kind, const std::vector<Shape>& shapes, int sm_count) {
    return cached_plan(kind, shapes, sm_count);
  });
  m.def(
      "constrain",
      [](Kind kind, std::optional<int> tile, std::optional<Multicast> multicast,
         std::optional<int> splits, std::optional<int> group, std::optional<int> products) {
        constrain(kind, {tile, multicast, splits, group, products});
      },
      "kind"_a, "tile"_a = py::none(), "multicast"_a = py::none(), "splits"_a = py::none(),
      "group"_a = py::none(), "products"_a = py::none());
}

void bind_explain(py::module_& m) {
  py::class_<ExplainedInput>(m, "ExplainedInput")
      .def(py::init([](uintptr_t address, std::array<int64_t, 2> sizes,
                       std::array<int64_t, 2> strides, DType dtype, DType gradient_dtype) {
        return ExplainedInput{
            {reinterpret_cast<void*>(address), sizes[0], sizes[1], strides[0], strides[1], dtype},
            gradient_dtype};
      }));
  py::class_<gemm::Launch>(m, "Launch")
      .def_readonly("kind", &gemm::Launch::kind)
      .def_readonly("plan", &gemm::Launch::plan)
      .def_readonly("names", &gemm::Launch::names)
      .def_readonly("shapes", &gemm::Launch::shapes);
  m.def("explain_gated_mlp", explain_gated_mlp);
}

void bind_costs(py::module_& m) {
  using namespace gemm;
  py::class_<Costs>(m, "Costs")
      .def(py::init<>())
      .def_readwrite("multiply", &Costs::multiply)
      .def_readwrite("loop", &Costs::loop)
      .def_readwrite("masked_loop", &Costs::masked_loop)
      .def_readwrite("receive", &Costs::receive)
      .def_readwrite("l2_read", &Costs::l2_read)
      .def_readwrite("handover", &Costs::handover)
      .def_readwrite("write", &Costs::write)
      .def_readwrite("issue", &Costs::issue)
      .def_readwrite("gate_up_weight", &Costs::gate_up_weight)
      .def_readwrite("gate_up_grad_weight", &Costs::gate_up_grad_weight)
      .def_readwrite("beside", &Costs::beside)
      .def_readwrite("launch", &Costs::launch)
      .def_readwrite("cluster_launch", &Costs::cluster_launch)
      .def_readwrite("dram_byte", &Costs::dram_byte)
      .def_readwrite("dram_reread", &Costs::dram_reread)
      .def_readwrite("dram_write", &Costs::dram_write)
      .def_readwrite("dram_latency", &Costs::dram_latency)
      .def_readwrite("exposed", &Costs::exposed)
      .def_readwrite("sum_launch", &Costs::sum_launch)
      .def_readwrite("sum_byte", &Costs::sum_byte);
  m.def("estimate", [](Kind kind, const std::vector<Shape>& shapes, int sm_count,
                       const Costs& costs, int tile, Multicast multicast, int splits) {
    return plan(kind, shapes, sm_count, {tile, multicast, splits}, costs).microseconds;
  });
}

}  // namespace
}  // namespace xops

PYBIND11_MODULE(_C, m) {
  m.def("build_info", xops::build_info);
  xops::bind_tiers(m);
  xops::bind_planner(m);
  xops::bind_explain(m);
  xops::bind_costs(m);
}
