#pragma once

#include <ATen/core/Tensor.h>

#include <unordered_set>

#include "runtime/program/code.h"
#include "runtime/weights/weight.h"

namespace stillrun {

/// The constants of one model, each storage once. All its methods and plans share it, and other models may share any
/// weight in it. Nothing is added once it has settled.
class WeightStore {
 public:
  /// What reads a part of a weight. Where several do, the later in this list counts.
  enum class Role : uint8_t { Filters, Matrix, Table };

  /// Unless it `will_pack`, it reads a source where it lies, even if another model has packed the same bytes.
  explicit WeightStore(bool will_pack = true) : will_pack_(will_pack) {}

  /// Holds the weights of `other` as they are, even those that it only borrows.
  void share(const WeightStore& other);

  /// Gives the storage of a weight with the same bytes: one that another model holds, or else one that borrows them.
  c10::Storage add(const c10::Storage& source);

  /// Takes in the other constants of a method, and notes how it reads each. With `packs`, products use panels.
  void add(const Code& code, bool packs);

  /// Packs each weight that only products read, and copies the others that it borrowed. So it makes one copy of each.
  void settle();

  /// Null if the storage is none of these.
  std::shared_ptr<Weight> find(const c10::Storage& storage) const;

  /// The panels that serve every operator that reads the storage, whatever the shapes. Empty if there are none.
  std::set<Placement> panels_of(const c10::Storage& storage) const;

  /// The same with those of embeddings, which read panels only if a product needs them or they are narrow.
  std::map<Placement, Role> parts_of(const c10::Storage& storage) const;
  std::vector<std::pair<Placement, Role>> all_parts() const;

  bool has_half_panels() const { return has_half_panels_; }  ///< Of a weight whose own dtype is a half.
  bool has_float_panels() const { return has_float_panels_; }
  bool has_rounded_weights() const { return has_rounded_weights_; }
  bool has_narrow_panels() const { return has_half_panels_ || has_rounded_weights_; }
  kernels::Format narrowest_format() const;

  /// From now on, the elements of each weight in `value` can be read. Other tensors are ignored.
  void keep(const c10::IValue& value);

  /// Every weight can be read while these last.
  std::vector<Weight::Lease> lease_all() const;

  /// The same for those among the values.
  std::vector<Weight::Lease> lease(c10::ArrayRef<c10::IValue> values) const;

  /// Throws if a weight was mapped from a file that has since been lost.
  void check_files() const;

  /// The one evaluator of constants: runs the operator on the stack. Declines if the operator refuses its arguments.
  void evaluate(const ops::Operator& op, ops::Stack& stack) const;

  /// Frees the derived forms that no plan uses.
  void trim() const;

  /// Of all the forms now held.
  size_t bytes() const;

 private:
  struct Entry {
    std::shared_ptr<Weight> weight;
    std::set<Placement> panels;
    std::map<Placement, Role> parts;
    bool is_read_plain = false;
    Weight::Lease kept;
  };

  Entry& entry_of(const at::Tensor& tensor);
  void add_call(const Instruction& instruction, const ops::Stack& constants, bool packs);
  void add_plain(const c10::IValue& value, bool kept, std::unordered_set<const void*>& objects);

  bool will_pack_;
  std::unordered_map<const c10::StorageImpl*, Entry> entries_;
  std::unordered_map<const c10::StorageImpl*, std::pair<c10::Storage, std::shared_ptr<Weight>>> borrowed_;
  std::mutex mutex_;           // For `kept`.
  bool aliases_known_ = true;  // A sparse tensor or a custom class could hold any weight unseen.
  bool has_half_panels_ = false, has_float_panels_ = false, has_rounded_weights_ = false;
};

}  // namespace stillrun
