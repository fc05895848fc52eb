#ifndef CC_CLIENT_BUNDLE_H_
#define CC_CLIENT_BUNDLE_H_

namespace tf_ps {

// Marks pulls and pushes of one thread that may travel together. Call Send before waiting for any.
class Bundle {
 public:
  Bundle() {}
  Bundle(const Bundle&) = delete;
  Bundle& operator=(const Bundle&) = delete;

  void Send() {}
};

}  // namespace tf_ps

#endif  // CC_CLIENT_BUNDLE_H_
