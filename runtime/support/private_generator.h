#pragma once

#include <ATen/core/Generator.h>

namespace stillrun {

/// While it lives, this thread's operators draw from `generator` in place of the process's default one. Saving the
/// default one and putting it back would rewind the numbers of other threads.
class PrivateGenerator {
 public:
  explicit PrivateGenerator(at::Generator generator);
  PrivateGenerator(const PrivateGenerator&) = delete;
  PrivateGenerator& operator=(const PrivateGenerator&) = delete;
  ~PrivateGenerator();

  /// This thread's innermost one, or null.
  static PrivateGenerator* current();

  /// For the next draw. If the model has called `torch.manual_seed`, which no dispatch key sees, the seed moves here.
  at::Generator& generator();

  /// A copy of the default generator as it is now.
  static at::Generator copy_of_default();

 private:
  at::Generator generator_;
  at::Generator default_before_ = copy_of_default();
  PrivateGenerator* outer_;
};

}  // namespace stillrun
