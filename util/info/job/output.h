// The forms in which a job is shown. What a process has said is printable ASCII by now, and each
// form escapes the characters that mean something in it.
#pragma once

#include "info/job/diagnosis.h"

namespace keel::info::job {

struct Screen {
  size_t rows;
  // Sentences are wrapped at this.
  size_t columns = SIZE_MAX;
  // If set, what the findings are about stands out.
  bool has_colour = false;
};

// As in "4 ranks of Open MPI on 2 hosts".
std::string title_of(const Job& job);

std::string as_text(const Job& job, const Diagnosis& diagnosis, const Screen& screen);
std::string as_json(const Job& job, const Diagnosis& diagnosis);
std::string as_prometheus(const Job& job);
std::string as_html(const Job& job, const Diagnosis& diagnosis);

}  // namespace keel::info::job
