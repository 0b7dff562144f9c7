// What a recording queue notes of each launch of the fused GEMM.
#pragma once

#include <string>
#include <vector>

#include "gemm/sm90/planner.h"

namespace xops::gemm {

struct Launch {
  Kind kind;
  Plan plan;
  std::vector<std::string> names;  // of its products
  std::vector<Shape> shapes;
};

}  // namespace xops::gemm
