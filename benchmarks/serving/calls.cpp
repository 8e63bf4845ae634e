// Times calls from C++: calls FOLDER ROUNDS. `python -m benchmarks.serving` fills the folder and runs this.

#include <ATen/Parallel.h>
#include <c10/core/InferenceMode.h>
#include <stillrun/model.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <future>
#include <latch>

#include "peers.h"

namespace {

using Clock = std::chrono::steady_clock;
using Samples = std::vector<double>;

// Turns are short, so that a slow spell of the machine falls on all alike.
constexpr std::chrono::milliseconds kTurn(100);

struct Runner {
  const char* name;
  Call call;
  Samples microseconds = {};
};

double quantile(Samples samples, double share) {
  const auto nth = samples.begin() + static_cast<ptrdiff_t>(share * static_cast<double>(samples.size() - 1));
  std::ranges::nth_element(samples, nth);
  return *nth;
}

Samples time_calls(const Call& call, const Arguments& arguments) {
  Samples microseconds;
  for (const auto end = Clock::now() + kTurn; Clock::now() < end;) {
    const auto start = Clock::now();
    call(arguments);
    microseconds.push_back(std::chrono::duration<double, std::micro>(Clock::now() - start).count());
  }
  return microseconds;
}

void report_latency(std::vector<Runner>& runners, const Arguments& arguments, int rounds) {
  for (int round = 0; round < rounds; ++round) {
    for (Runner& runner : runners) {
      std::ranges::copy(time_calls(runner.call, arguments), std::back_inserter(runner.microseconds));
    }
  }
  std::printf("%-24s %10s %10s %10s\n", "", "p50, us", "p99, us", "calls");
  for (const auto& [name, call, samples] : runners) {
    std::printf("%-24s %10.2f %10.2f %10zu\n", name, quantile(samples, 0.5), quantile(samples, 0.99), samples.size());
  }
}

/// Calls a second in all, with one thread for each of `models`.
double throughput(const std::vector<stillrun::Model>& models, const Arguments& shared) {
  std::latch all_warm(std::ssize(models));
  const auto work = [&](const stillrun::Model& model) {
    at::init_num_threads();
    Arguments arguments;  // Threads that shared tensors would contend for their reference counts.
    for (const c10::IValue& argument : shared) {
      arguments.emplace_back(argument.toTensor().clone());
    }
    model.run(arguments);
    all_warm.arrive_and_wait();
    const auto start = Clock::now();
    double calls = 0;
    for (; Clock::now() < start + kTurn; ++calls) {
      model.run(arguments);
    }
    return calls / std::chrono::duration<double>(Clock::now() - start).count();
  };
  std::vector<std::future<double>> rates;
  for (const stillrun::Model& model : models) {
    rates.push_back(std::async(std::launch::async, work, model));
  }
  double total = 0;
  for (std::future<double>& rate : rates) {
    total += rate.get();
  }
  return total;
}

/// Threads on two models share nothing of stillrun's, so they show what the machine itself allows.
void report_scaling(const stillrun::Model& model, const stillrun::Model& other, const Arguments& arguments,
                    int rounds) {
  struct Team {
    const char* name;
    std::vector<stillrun::Model> models;
    Samples rates = {}, speedups = {};
  };
  std::vector<Team> teams{
      {"one thread", {model}}, {"two threads, one model", {model, model}}, {"two threads, two models", {model, other}}};
  for (int round = 0; round < rounds; ++round) {
    for (Team& team : teams) {
      team.rates.push_back(throughput(team.models, arguments));
      team.speedups.push_back(team.rates.back() / teams.front().rates.back());
    }
  }
  std::printf("%-24s %10s %10s %12s\n", "", "calls/s", "speedup", "quartiles");
  for (const auto& [name, models, rates, speedups] : teams) {
    std::printf("%-24s %10.0f %10.2f %7.2f-%.2f\n", name, quantile(rates, 0.5), quantile(speedups, 0.5),
                quantile(speedups, 0.25), quantile(speedups, 0.75));
  }
  std::puts("");
}

}  // namespace

int main(int argc, char** argv) {
  const int rounds = argc == 3 ? std::atoi(argv[2]) : 0;
  if (rounds < 1) {
    std::fputs("usage: calls FOLDER ROUNDS\n", stderr);
    return 2;
  }
  const std::filesystem::path folder = argv[1];
  at::set_num_threads(1);
  const c10::InferenceMode inference;

  const Arguments arguments = load_value(folder / "arguments.pt").toTupleRef().elements().vec();
  const at::Tensor expected = load_value(folder / "expected.pt").toTensor();
  const auto model = stillrun::Model::load(folder / "model.pt");
  std::vector<Runner> runners{
      {"stillrun", [&](const Arguments& given) { return model.run(given); }},
      {"TorchScript, frozen", interpreter(folder / "script.pt")},
      {"Static Runtime", static_runtime(folder / "script.pt")},
  };
  for (const Runner& runner : runners) {
    time_calls(runner.call, arguments);  // Each optimises during its first calls.
    const at::Tensor result = runner.call(arguments).toTensor();
    if (result.sizes() != expected.sizes() || !result.allclose(expected, 1e-4, 1e-5)) {
      std::fprintf(stderr, "%s does not give eager's result\n", runner.name);
      return 1;
    }
  }
  // Threads come first: until a process starts one, glibc and libstdc++ skip locks and atomics that a server pays for.
  report_scaling(model, stillrun::Model::load(folder / "model.pt"), arguments, rounds);
  report_latency(runners, arguments, rounds);
}
