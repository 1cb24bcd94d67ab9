#include <math.h>

#ifdef _WIN32
__declspec(dllexport)  // as in many libraries, and it must not hide the other function
#endif
int whole_pi(void) { return M_PI; }

int has_vectors(void) {
#if defined(__AVX2__) || defined(__ARM_FEATURE_SVE)
  return 1;
#endif
  return 0;
}
