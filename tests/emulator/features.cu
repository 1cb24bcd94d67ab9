// Uses each thing that the emulator offers. It is real CUDA too, and checks.py says what each operator must give.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <opkiln/op.h>

#include <cub/cub.cuh>

namespace cg = cooperative_groups;
using opkiln::In, opkiln::Out, opkiln::stream;

namespace inner {
template <int by, class T, class Unused = void>
__global__ void __launch_bounds__(64) add(T *y, int times = 1) {
  *y += by * times;
}
}  // namespace inner
__global__ void plain(int *y);
__global__ void plain(int *y) { *y += 1; }
template <class Work>
__global__ void apply(Work work) {
  work();
}
#define LAUNCH(kernel, ...) kernel<<<1, 1, 0, stream()>>>(__VA_ARGS__)
__host__ __device__ int side() {
#ifdef __CUDA_ARCH__
  return 1000000;
#else
  return 10000000;
#endif
}
__global__ void add_side(int *y, int hosts) { *y += side() + hosts; }

void launches(In<int> x, Out<int> y) {
  int *const out = y.data();
  cudaMemcpyAsync(out, x.data(), sizeof(int), cudaMemcpyDeviceToDevice, stream());
  LAUNCH(plain, out);
  inner::add<10><<<dim3(1), (2 >> 1), 0, stream()>>>(out);
  ::inner::add<(200 >> 1), int, In<In<int>>>
      <<<1,  // a comment with <<< in it
         1, 0, stream()>>>(out, 2);
  void (*const table[])(int *) = {plain};
  if (x.size()) (table[0])<<<1, 1, 0, stream()>>>(out);
  else table[0] << <1, 1, 0, stream() >> > (nullptr);
  for (int i = 0; i < 3; ++i) apply<<<1, 1, 0, stream()>>>([=] __device__() { *out += 1000; });
  int *copy = out;
  void *arguments[] = {&copy};
  cudaLaunchKernel(plain, 1, 1, arguments, 0, stream());
  LAUNCH(add_side, out, side());
  OPKILN_CHECK(sizeof "<<<1, 1>>>" == 11);
}
OPKILN_OP("launches(x[1]) -> y[1]", launches);

__constant__ int weights[6];
__global__ void place(Out<int> y) {
  const unsigned at[] = {blockIdx.z, blockIdx.y, blockIdx.x, threadIdx.z, threadIdx.y, threadIdx.x};
  int sum = gridDim.z + blockDim.y;
  for (int axis = 0; axis < 6; ++axis) sum += at[axis] * weights[axis];
  y(at[0], at[1], at[2], at[3], at[4], at[5]) = sum;
}
void grid(In<int> w, Out<int> y) {
  cudaMemcpyToSymbolAsync(weights, w.data(), sizeof weights, 0, cudaMemcpyDeviceToDevice, stream());
  place<<<dim3(4, 3, 2), dim3(7, 5, 3), 0, stream()>>>(y);
}
OPKILN_OP("grid(w[6]) -> y[2, 3, 4, 3, 5, 7]", grid);

template <class T>
__global__ void turn(In<T> x, Out<T> y) {
  __shared__ T first[64], second[2][32];
  extern __shared__ __align__(16) unsigned char bytes[];
  T *const third = reinterpret_cast<T *>(bytes) + 15000;
  const int at = threadIdx.x;
  first[at] = x(blockIdx.x, at);
  __syncthreads();
  second[at / 32][at % 32] = first[63 - at];
  const int positive = __syncthreads_count(first[at] > 0);
  third[at] = second[1 - at / 32][at % 32];
  const int flags = 100 * !!__syncthreads_or(at == 40) + 1000 * !!__syncthreads_and(at < 63);
  y(blockIdx.x, at) = third[(at + 1) % 64] + positive + flags;
}
void shared(In<int> x, Out<int> y) {
  cudaFuncSetAttribute(turn<int>, cudaFuncAttributeMaxDynamicSharedMemorySize, 61000);
  turn<<<x.shape(0), 64, 61000, stream()>>>(x, y);
}
OPKILN_OP("shared(x[n, 64]) -> y[n, 64]", shared);

__global__ void exchange(In<int> x, Out<int> y) {
  const int at = threadIdx.x, own = x[at];
  int row = 0, same;
  y(row++, at) = __shfl_sync(~0u, own, 5);
  y(row++, at) = __shfl_sync(~0u, own, 11, 8);
  y(row++, at) = __shfl_up_sync(~0u, own, 3, 16);
  y(row++, at) = int(__shfl_down_sync(~0u, double(own), 3));
  y(row++, at) = __shfl_xor_sync(~0u, own, 6);
  y(row++, at) = __ballot_sync(~0u, own > 0);
  y(row++, at) = !!__any_sync(~0u, at == 3) + 2 * !!__all_sync(~0u, at != 3);
  y(row++, at) = __match_any_sync(~0u, own);
  y(row++, at) = __match_all_sync(~0u, at < 40, &same) + same;
  y(row++, at) = __reduce_add_sync(~0u, own);
  y(row++, at) = __reduce_max_sync(at % 2 ? 0xaaaaaaaa : 0x55555555, own);
  if (at % 32 >= 4) return;
  y(row - 1, at) = __reduce_min_sync(15, own);
}
void warps(In<int> x, Out<int> y) { exchange<<<1, 64, 0, stream()>>>(x, y); }
OPKILN_OP("warps(x[64]) -> y[11, 64]", warps);

extern __shared__ int outside[];
__global__ void count(In<int> x, int *y, float *sum) {
  int &total = outside[0];
  if (!threadIdx.x) total = 0;
  __syncthreads();
  const int own = x(blockIdx.x, threadIdx.x);
  atomicAdd(&total, own), atomicMax(y + 1, own), atomicMin(y + 2, own), atomicXor(y + 3, own), atomicAdd(sum, float(own));
  atomicInc(reinterpret_cast<unsigned *>(y + 4), 6);
  __syncthreads();
  if (threadIdx.x) return;
  while (atomicCAS(y + 5, 0, 1)) continue;
  __threadfence();
  *static_cast<volatile int *>(y) += total;
  __threadfence();
  atomicExch(y + 5, 0);
}
void atomics(In<int> x, Out<int> y, Out<float> sum) {
  cudaMemsetAsync(y.data(), 0, 6 * sizeof(int), stream()), cudaMemsetAsync(sum.data(), 0, sizeof(float), stream());
  count<<<x.shape(0), 64, 4, stream()>>>(x, y.data(), sum.data());
}
OPKILN_OP("atomics(x[n, 64]) -> (y[6], sum[])", atomics);

__global__ void compute(In<float> x, Out<float> y) {
  const int at = threadIdx.x;
  const float4 four = __ldg(reinterpret_cast<const float4 *>(x.data()) + at / 4);
  const float own = x[at];
  const __half2 pair = __floats2half2_rn(own, four.w);
  const unsigned bits = __float_as_uint(own);
  int row = 0;
  y(row++, at) = four.x + four.w;
  y(row++, at) = __half2float(__hmul(__float2half(own), __float2half(1.1f)));
  y(row++, at) = __high2float(__hadd2(pair, __lowhigh2highlow(pair)));
  y(row++, at) = __bfloat162float(__float2bfloat16(own));
  y(row++, at) = float(__nv_fp8_e4m3(own * 200));
  y(row++, at) = float(__nv_fp8_e5m2(own));
  y(row++, at) = __float2int_rd(own) + 100 * __float2int_rn(own);
  y(row++, at) = __popc(bits) + 100 * __clz(bits) + 10000 * __ffs(__brev(bits));
  y(row++, at) = __byte_perm(bits, 0, 0x4423) + __umulhi(bits, 256);
  y(row++, at) = __fadd_ru(own, 1e-20f);
  y(row++, at) = max(own, 0.5f) + __saturatef(own);
  y(row++, at) = rsqrtf(fabsf(own)) + __expf(own) + erfinvf(own / 10) + normcdff(own) + sinpif(own);
}
void numbers(In<float> x, Out<float> y) { compute<<<1, 64, 0, stream()>>>(x, y); }
OPKILN_OP("numbers(x[64]) -> y[12, 64]", numbers);

struct Larger {
  __device__ int operator()(int a, int b) const { return a > b ? a : b; }
};
__global__ void cooperate(In<int> x, Out<int> y) {
  const cg::thread_block block = cg::this_thread_block();
  const auto tile = cg::tiled_partition<8>(block);
  const int at = block.thread_rank(), own = x[at];
  __shared__ union {
    cub::BlockReduce<int, 64>::TempStorage reduce;
    cub::BlockScan<int, 64>::TempStorage scan;
    cub::WarpReduce<int>::TempStorage warp_reduce[2];
    cub::WarpScan<int, 16>::TempStorage warp_scan[4];
  } storage;
  int row = 0, found, total, pair[] = {own, 1};
  y(row++, at) = cg::reduce(tile, own, cg::plus<int>());
  y(row++, at) = cg::inclusive_scan(tile, own) + 1000 * tile.meta_group_rank();
  y(row++, at) = tile.shfl(own, 2) + 1000 * tile.ballot(own > 0);
  found = cub::BlockReduce<int, 64>(storage.reduce).Reduce(own, Larger(), 50);
  y(row++, at) = at ? 0 : found;
  block.sync();
  cub::BlockScan<int, 64>(storage.scan).ExclusiveSum(own, found, total);
  y(row++, at) = found + 1000 * total;
  block.sync();
  cub::BlockScan<int, 64>(storage.scan).InclusiveSum(pair, pair);
  y(row++, at) = pair[1];
  block.sync();
  found = cub::WarpReduce<int>(storage.warp_reduce[at / 32]).Sum(own);
  y(row++, at) = at % 32 ? 0 : found;
  block.sync();
  cub::WarpScan<int, 16>(storage.warp_scan[at / 16]).InclusiveScan(own, found, Larger());
  y(row++, at) = found;
}
void groups(In<int> x, Out<int> y) { cooperate<<<1, 64, 0, stream()>>>(x, y); }
OPKILN_OP("groups(x[64]) -> y[8, 64]", groups);

// Groups of lanes that are not neighbours.
__global__ void regroup(In<int> x, Out<int> y) {
  const int at = threadIdx.x, own = x[at];
  const auto warp = cg::tiled_partition<32>(cg::this_thread_block());
  const cg::coalesced_group third = cg::labeled_partition(warp, at % 32 % 3);
  y(0, at) = cg::reduce(third, own, cg::plus<int>());
  y(1, at) = third.thread_rank() + 100 * third.size() + 10000 * third.meta_group_rank();
  y(2, at) = third.shfl(own, 1) + 1000 * third.ballot(own > 0);
  y(3, at) = cg::tiled_partition(third, 4).shfl(own, 0);
  const cg::coalesced_group side = cg::binary_partition(warp, at % 2 == 0);
  y(4, at) = cg::inclusive_scan(side, own) + 1000 * side.meta_group_rank();
  const cg::coalesced_group here = cg::coalesced_threads();  // of any size, on a GPU
  y(5, at) = cg::reduce(here, 1, cg::plus<int>()) == int(here.size());
}
void parts(In<int> x, Out<int> y) { regroup<<<1, 64, 0, stream()>>>(x, y); }
OPKILN_OP("parts(x[64]) -> y[6, 64]", parts);

// A float that an integer cannot hold becomes the nearest that it can. The rest only look like casts.
struct Counter {
  unsigned low : 4;
  __device__ int operator()(int) const { return (int)low; }
  __device__ explicit operator int() { return static_cast<int>(sizeof(int) * (size_t)(2.5)); }
};
__global__ void convert(In<float> x, Out<int64_t> y) {
  const int at = threadIdx.x;
  Counter counter{3};
  y(0, at) = (uint32_t)floor(x[at]);
  y(1, at) = static_cast<int>(x[at]);
  y(2, at) = (long long)(unsigned int)(x[at] * 2) + (int)counter + counter(0);
}
void casts(In<float> x, Out<int64_t> y) { convert<<<(int)(1.5), static_cast<int>(4.5), 0, stream()>>>(x, y); }
OPKILN_OP("casts(x[4]) -> y[3, 4]", casts);

// The classic reduction.
__global__ void halve(In<int> x, int *y) {
  __shared__ volatile int part[256];
  const int at = threadIdx.x;
  part[at] = x[blockIdx.x * 256 + at];
  __syncthreads();
  for (int half = 128; half > 32; half /= 2) {
    if (at < half) part[at] = part[at] + part[at + half];
    __syncthreads();
  }
  for (int half = 32; at < 32 && half; half /= 2) {
    const int sum = part[at] + part[at + half];
    __syncwarp();
    part[at] = sum;
    __syncwarp();
  }
  if (!at) atomicAdd(y, part[0]);
}
void total(In<int> x, Out<int> y) {
  cudaMemsetAsync(y.data(), 0, sizeof(int), stream());
  halve<<<x.size() / 256, 256, 0, stream()>>>(x, y.data());
}
OPKILN_OP("total(x[n, 256]) -> y[]", total);
