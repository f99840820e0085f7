// What the kernels use of Metal's library, declared for C++ for OpenCL, which has address spaces too.

#define device __global
#define constant __constant
#define threadgroup __local

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint, uint32_t;
typedef short int16_t;
typedef int int32_t;
typedef _Float16 float16_t;
struct uint3 {
  uint x, y, z;
};

struct bfloat16_t {
  ushort bits;
  bfloat16_t() = default;
  explicit bfloat16_t(float);
  operator float() const;
  operator float() const constant;
};

#define INFINITY __builtin_inff()
enum class mem_flags { mem_threadgroup };
void threadgroup_barrier(mem_flags);
float simd_shuffle_xor(float, ushort);
float fabs(float), rsqrt(float);
float min(float, float), max(float, float);
int min(int, int), max(int, int);
uint min(uint, uint), max(uint, uint);
long min(long, long), max(long, long);
namespace precise {
float exp(float), log(float);
}
