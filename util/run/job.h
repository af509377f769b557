// What can be told about an MPI job from its command line, before it runs.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace keel::run {

enum Mpi : unsigned {
  kOpenMpi = 1,
  kMpich = 2,
  kMvapich = 4,
  kIntelMpi = 8,
  kAnyMpi = kOpenMpi | kMpich | kMvapich | kIntelMpi
};

class Job {
 public:
  // Asks the launcher for its version, if there is a well-known one.
  explicit Job(std::vector<std::string> command);

  Mpi mpi() const { return mpi_; }
  // A wrapper may change the PATH or the root, and so start another launcher of the same name.
  bool has_wrapper() const { return launcher_ != 0; }
  // These four are false when the answer is unknown.
  bool is_open_mpi_4() const { return is_open_mpi_4_; }
  bool makes_no_windows() const;
  bool lacks_libfabric() const { return lacks_libfabric_; }
  bool has_one_node() const;
  // The job has Open MPI's option for fault tolerance.
  bool is_fault_tolerant() const;
  // What the ranks will get for a variable, from the launcher's options or else the environment.
  std::optional<std::string> value_of(const std::string& variable) const;

 private:
  void recognise(const std::string& launcher);

  std::vector<std::string> command_;
  size_t launcher_ = 0;
  Mpi mpi_ = kAnyMpi;
  bool lacks_libfabric_ = false;
  bool is_open_mpi_4_ = false;
};

}  // namespace keel::run
