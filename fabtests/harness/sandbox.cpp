#include "fabtests/harness/sandbox.h"

#include <fcntl.h>
#include <grp.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <malloc.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <random>
#include <sstream>
#include <thread>
#include <vector>

#include "fabtests/harness/runner.h"

namespace keel::test {

void enter_namespaces(int flags) {
  const std::string uid = std::to_string(geteuid());
  const std::string gid = std::to_string(getegid());
  CHECK(unshare(CLONE_NEWUSER | flags) == 0);
  write_file("/proc/self/setgroups", "deny");
  write_file("/proc/self/uid_map", "0 " + uid + " 1");
  write_file("/proc/self/gid_map", "0 " + gid + " 1");
  if ((flags & CLONE_NEWPID) == 0) return;
  const pid_t child = fork();
  CHECK(child >= 0);
  if (child == 0) return void(prctl(PR_SET_PDEATHSIG, SIGKILL));
  int status = 0;
  waitpid(child, &status, 0);
  _exit(WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
}

void enter_user_namespace_of(int pid) {
  const int fd = open(("/proc/" + std::to_string(pid) + "/ns/user").c_str(), O_RDONLY | O_CLOEXEC);
  CHECK(setns(fd, CLONE_NEWUSER) == 0);
  close(fd);
}

void mount_tmpfs(const std::string& directory, const std::string& size) {
  CHECK(mount("tmpfs", directory.c_str(), "tmpfs", 0,
              size.empty() ? "" : ("size=" + size).c_str()) == 0);
}

void deny_calls(std::initializer_list<long> numbers, int error) {
  std::vector<sock_filter> steps{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr))};
  for (const long number : numbers) {
    steps.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, static_cast<unsigned>(number), 0, 1));
    steps.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | static_cast<unsigned>(error)));
  }
  steps.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
  const sock_fprog program{static_cast<unsigned short>(steps.size()), steps.data()};
  CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
        syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &program) == 0);
}

void deny_single_copy() { deny_calls({SYS_process_vm_readv, SYS_process_vm_writev}); }

void become_user(unsigned uid) {
  if (geteuid() != 0) return;
  CHECK(setgroups(0, nullptr) == 0 && setgid(uid) == 0 && setuid(uid) == 0);
  // Changing user clears both, which a process started as that user would have.
  prctl(PR_SET_DUMPABLE, 1);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
}

void shell(const std::string& command) {
  if (std::system(("PATH=$PATH:/sbin:/usr/sbin; " + command).c_str()) != 0)
    fail(__FILE__, __LINE__, "failed: " + command);
}

Shortage::Shortage(int resource, size_t spare) : resource_(resource) {
  const int lowest_free = dup(STDIN_FILENO);
  close(lowest_free);
  const size_t used = resource == RLIMIT_NOFILE
                          ? static_cast<size_t>(lowest_free)
                          : std::stoul(read_file("/proc/self/statm")) * getpagesize();
  getrlimit(resource, &before_);
  const rlimit limit{used + spare, before_.rlim_max};
  CHECK(setrlimit(resource, &limit) == 0);
}

CapturedErrors::CapturedErrors()
    : saved_(dup(STDERR_FILENO)), file_(memfd_create("stderr", MFD_CLOEXEC)) {
  CHECK(dup2(file_, STDERR_FILENO) >= 0);
}

CapturedErrors::~CapturedErrors() {
  dup2(saved_, STDERR_FILENO);
  close(saved_);
  close(file_);
}

std::string CapturedErrors::text() const {
  std::string text(lseek(file_, 0, SEEK_END), 0);
  text.resize(std::max<ssize_t>(pread(file_, text.data(), text.size(), 0), 0));
  return text;
}

void write_file(const std::string& path, const std::string& text) {
  std::ofstream file(path);
  if (!(file << text << std::flush)) fail(__FILE__, __LINE__, "cannot write " + path);
}

std::string read_file(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

std::string host_name() {
  char name[64] = {};
  gethostname(name, sizeof name - 1);
  return name;
}

size_t count_entries(const std::string& directory) {
  return static_cast<size_t>(std::distance(std::filesystem::directory_iterator(directory), {}));
}

pid_t thread_named(const std::string& name) {
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task"))
    if (read_file(task.path() / "comm") == name + "\n") return std::stoi(task.path().filename());
  return 0;
}

size_t resident_bytes() {
  const std::string totals = read_file("/proc/self/smaps_rollup");
  return std::stoul(totals.substr(totals.find("Rss:") + 4)) * 1024;
}

size_t resident_bytes_in_use() {
  malloc_trim(0);
  return resident_bytes();
}

bool is_watched(const void* address) {
  std::istringstream lines(read_file("/proc/self/smaps"));
  bool inside = false;
  for (std::string line; std::getline(lines, line);) {
    void* start = nullptr;
    void* end = nullptr;
    if (std::sscanf(line.c_str(), "%p-%p ", &start, &end) == 2)
      inside = start <= address && address < end;
    if (inside && line.starts_with("VmFlags:")) return line.find(" uw") != std::string::npos;
  }
  return false;
}

void beside_allocating_threads(const std::function<void()>& work) {
  const auto allocate = [](const std::stop_token& stop) {
    for (; !stop.stop_requested(); usleep(20)) {
      void* page = mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      CHECK(page != MAP_FAILED);
      *static_cast<char*>(page) = 1;
      munmap(page, 1);
    }
  };
  const std::jthread others[] = {std::jthread(allocate), std::jthread(allocate)};
  work();
}

namespace {

bool apply_name(int socket, const std::string& name,
                int (*apply)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address{AF_UNIX, {}};
  name.copy(address.sun_path + 1, name.size());
  return apply(socket, reinterpret_cast<sockaddr*>(&address),
               offsetof(sockaddr_un, sun_path) + 1 + name.size()) == 0;
}

}  // namespace

int abstract_socket(const std::string& name, int type,
                    int (*apply)(int, const sockaddr*, socklen_t)) {
  const int result = socket(AF_UNIX, type, 0);
  CHECK(apply_name(result, name, apply));
  return result;
}

// It starts at random, since runs in other network namespaces may share the host's users.
unsigned claim_number(const std::string& purpose, unsigned count) {
  const int claim = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  const unsigned first = std::random_device()() % count;
  for (unsigned tries = 0; tries < count; ++tries) {
    const unsigned number = (first + tries) % count;
    if (apply_name(claim, "test-" + purpose + "-" + std::to_string(number), bind)) return number;
  }
  fail(__FILE__, __LINE__, "every " + purpose + " is taken");
}

TemporaryDirectory::TemporaryDirectory() : path("/tmp/keel-test-XXXXXX") {
  CHECK(mkdtemp(path.data()) != nullptr);
}

TemporaryDirectory::~TemporaryDirectory() {
  std::error_code ignored;
  std::filesystem::remove_all(path, ignored);
}

}  // namespace keel::test
