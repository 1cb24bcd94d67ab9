#include <math.h>

double power(double x) { return pow(x, EXPONENT); }
