// What CUDA gives a kernel, for the host's compiler.
#define __device__ static
#define __global__

struct Index {
    unsigned x;
};
Index thread_index(), block_index(), block_size();
#define threadIdx thread_index()
#define blockIdx block_index()
#define blockDim block_size()

unsigned short add_halves(unsigned short a, unsigned short b);
unsigned short scale_half(unsigned short a, long long weight);
