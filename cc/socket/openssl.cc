#include "cc/socket/openssl.h"

#include <dlfcn.h>

#include <initializer_list>

namespace tf_ps::openssl {
namespace {

bool Load(const char* name, Api& api) {
  void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
  bool is_whole = library;
#define TF_PS_LOOK_UP(Result, name, parameters) \
  is_whole = is_whole && (api.name = reinterpret_cast<decltype(api.name)>(dlsym(library, #name)));
  TF_PS_OPENSSL_FUNCTIONS(TF_PS_LOOK_UP)
#undef TF_PS_LOOK_UP
  return is_whole;
}

}  // namespace

const Api* Find() {
  static Api api;
  static const bool found = Load("libssl.so.3", api) || Load("libssl.so.1.1", api);
  return found ? &api : nullptr;
}

}  // namespace tf_ps::openssl
