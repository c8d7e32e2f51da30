// For errors that name a value.
#pragma once

#include <sstream>
#include <stdexcept>

namespace attnpin {

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

}  // namespace attnpin
