// Turns exceptions into the text that `outcome` in shim.rs reads.
#pragma once

#include <c10/util/Exception.h>

#include <string>

// Returns null, or else what went wrong. The text lasts until this thread's next failure.
template <typename Work>
const char* attempt(Work work) noexcept {
  thread_local std::string message;
  try {
    work();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}
