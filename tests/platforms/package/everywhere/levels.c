int has_vectors(void) {
#if defined(__AVX2__) || defined(__ARM_FEATURE_SVE)
  return 1;
#endif
  return 0;
}
