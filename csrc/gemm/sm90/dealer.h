// Deals a launch's units to its workers, each time to those with the least work so far.
#pragma once

#include <algorithm>
#include <span>

#include "gemm/sm90/schedule.h"

namespace xops::gemm {

class Dealer {
 public:
  // The first deal goes to the first `openers` workers alone.
  Dealer(int workers, int openers) : groups_{{0, openers}}, waiting_{openers, workers - openers} {}

  // Adds the runs for `units` units from `begin` on, which each take `time`.
  void deal(int begin, int units, double time, Schedule& schedule) {
    int taken[kMaxGroups] = {};
    Group rest{};  // the workers that the last, partial round leaves out
    for (int left = units; left > 0;) {
      Group* group = std::min_element(groups_, groups_ + count_, lighter);
      // Whole rounds go out in bulk while the end is far off.
      const int rounds = std::max(1, left / (count_ == 1 ? group->workers : 16 * workers()));
      const int share = std::min(left, rounds * group->workers);
      if (share < group->workers)
        rest = {group->first + share, group->workers - share, group->load};
      taken[group - groups_] += share;
      group->load += rounds * time;
      left -= share;
    }
    for (int g = 0; g < count_; ++g) {
      if (taken[g] == 0) continue;
      Group& group = groups_[g];
      schedule.runs[schedule.run_count++] = {begin, begin + taken[g], group.first, group.workers};
      begin += taken[g];
      if (const int partial = taken[g] % group.workers) group.workers = partial;
    }
    if (rest.workers) groups_[count_++] = rest;
    if (waiting_.workers) groups_[count_++] = waiting_;
    waiting_ = {};
  }

  double longest() const { return std::max_element(groups_, groups_ + count_, lighter)->load; }

  // How many workers have to be launched: up to the last that has work.
  int workers_needed() const {
    int needed = 0;
    for (const Group& g : std::span(groups_, count_)) {
      if (g.load > 0) needed = std::max(needed, g.first + g.workers);
    }
    return needed;
  }

 private:
  struct Group {  // neighbouring workers with equal loads
    int first, workers;
    double load;
  };
  static bool lighter(const Group& a, const Group& b) { return a.load < b.load; }

  int workers() const {
    int total = 0;
    for (const Group& g : std::span(groups_, count_)) total += g.workers;
    return total;
  }

  static constexpr int kMaxGroups = kMaxProblems + 2;
  Group groups_[kMaxGroups];
  Group waiting_;
  int count_ = 1;
};

}  // namespace xops::gemm
