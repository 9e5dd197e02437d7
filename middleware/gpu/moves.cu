// One launch runs a table of boxes, each a nest of loops over a target and a source. A thread has one
// target cell. launches.py writes the table. No header is included, so NVRTC needs no toolkit.
// Loops are short, and unrolling their divisions would only multiply the time to compile.

typedef long long Int;

enum Operation { COPY, ADD_INTEGERS, ADD_FLOATS };

struct Loop {
    Int length, to, from;  // strides in bytes
};

struct Box {
    Int first_block, to, from, operation, cell_bytes;
    Int loops;         // where the loops are in the table: the spreading ones, then the repeating ones
    Int spread, cells; // loops that reach each target cell once, by falling stride, and their product
    Int repeat, terms; // loops that stay on a target cell, and their product
    Int rivals, rival_count;  // where the rising numbers are of the boxes that may share target cells
    Int from_weight, to_weight;  // the factors in a sum
    Int rows, lists_target;      // where a list's rows are in the table, or 0; and whose they are
    Loop along;                  // the list's loop, around all others; without a list, one turn
};

struct alignas(16) Wide {
    Int low, high;
};

struct Half {
    unsigned short bits;
};

template <class T> __device__ T plus(T a, T b) { return a + b; }

// CuPy compiles with -ftz=true, under which a plain sum would lose the subnormal numbers that a CPU keeps.
__device__ float plus(float a, float b) {
#ifdef __CUDA_ARCH__
    asm("add.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
#else
    a += b;
#endif
    return a;
}

__device__ Half plus(Half a, Half b) {
#ifdef __CUDA_ARCH__
    asm("add.f16 %0, %0, %1;" : "+h"(a.bits) : "h"(b.bits));
#else
    a.bits = add_halves(a.bits, b.bits);
#endif
    return a;
}

// With an explicit rounding, so that no product is fused with the sum that follows it.
template <class T> __device__ T scaled(T value, Int weight) { return value * (unsigned long long)weight; }

__device__ float scaled(float value, Int weight) {
#ifdef __CUDA_ARCH__
    asm("{.reg .f32 w; cvt.rn.f32.s64 w, %1; mul.rn.f32 %0, %0, w;}" : "+f"(value) : "l"(weight));
#else
    value *= weight;
#endif
    return value;
}

__device__ double scaled(double value, Int weight) {
#ifdef __CUDA_ARCH__
    asm("{.reg .f64 w; cvt.rn.f64.s64 w, %1; mul.rn.f64 %0, %0, w;}" : "+d"(value) : "l"(weight));
#else
    value *= weight;
#endif
    return value;
}

__device__ Half scaled(Half value, Int weight) {
#ifdef __CUDA_ARCH__
    asm("{.reg .f16 w; cvt.rn.f16.s64 w, %1; mul.rn.f16 %0, %0, w;}" : "+h"(value.bits) : "l"(weight));
#else
    value.bits = scale_half(value.bits, weight);
#endif
    return value;
}

template <class T> __device__ T weighed(T value, Int weight) { return weight == 1 ? value : scaled(value, weight); }

// Leaves the quotient in `value` and returns the remainder. A GPU divides 32 bits far faster than 64.
__device__ Int divide(Int &value, Int divisor) {
    const Int whole = value;
    value = (whole | divisor) >> 32 ? whole / divisor : (Int)((unsigned)whole / (unsigned)divisor);
    return whole - value * divisor;
}

// Moves both addresses to the `index`-th turn of the loops.
__device__ void walk(const Loop *loops, Int depth, Int index, Int &to, Int &from) {
#pragma unroll 1
    for (Int k = depth - 1; k >= 0; k--) {
        const Int counter = k ? divide(index, loops[k].length) : index;
        to += counter * loops[k].to;
        from += counter * loops[k].from;
    }
}

// Whether the box has the target cell at `to`; if so, `from` is the cell's first term.
__device__ bool reaches(const Int *table, const Box &box, Int to, Int &from) {
    const Loop *loops = (const Loop *)(table + box.loops);
    Int rest = to - box.to;
    if (rest < 0) return false;
    from = box.from;
#pragma unroll 1
    for (Int k = 0; k < box.spread; k++) {
        Int counter = rest;
        rest = divide(counter, loops[k].to);
        if (counter >= loops[k].length) return false;
        from += counter * loops[k].from;
    }
    return rest == 0;
}

// A message with several dtypes has cells at any address, and a misaligned access would end the process.
template <class T> __device__ T load(Int address) {
    if (address % sizeof(T) == 0) return *(const T *)address;
    T value;
    for (unsigned k = 0; k < sizeof(T); k++) ((char *)&value)[k] = ((const char *)address)[k];
    return value;
}

template <class T> __device__ T add_terms(const Int *table, const Box &box, T sum, Int first) {
    const Loop *loops = (const Loop *)(table + box.loops) + box.spread;
#pragma unroll 1
    for (Int k = 0; k < box.terms; k++) {
        Int unused = 0, from = first;
        walk(loops, box.repeat, k, unused, from);
        sum = plus(sum, weighed(load<T>(from), box.from_weight));
    }
    return sum;
}

// Of the boxes that share a cell, the first makes the whole sum, in their order: no race and no atomics.
// Likewise, of the turns that list one row, the first adds them all.
template <class T> __device__ void add(const Int *table, Int number, Int turn, Int to, Int from) {
    const Box *boxes = (const Box *)table;
    const Int *rows = boxes[number].lists_target ? table + boxes[number].rows : nullptr;
    if (rows && turn && rows[turn - 1] == rows[turn]) return;
    const Int *rival = table + boxes[number].rivals, *end = rival + boxes[number].rival_count;
    Int other;
#pragma unroll 1
    for (; rival < end && *rival < number; rival++)
        if (reaches(table, boxes[*rival], to, other)) return;
    T sum = add_terms(table, boxes[number], weighed(*(const T *)to, boxes[number].to_weight), from);
#pragma unroll 1
    for (; rival < end; rival++)
        if (reaches(table, boxes[*rival], to, other)) sum = add_terms(table, boxes[*rival], sum, other);
#pragma unroll 1
    for (; rows && turn + 1 < boxes[number].along.length && rows[turn + 1] == rows[turn]; turn++)
        sum = add_terms(table, boxes[number], sum, from += boxes[number].along.from);
    *(T *)to = sum;
}

template <class T> __device__ void copy(Int to, Int from) { *(T *)to = *(const T *)from; }

__device__ Int box_of_block(const Box *boxes, Int count, Int block) {
    Int low = 0, high = count;
    while (high - low > 1) {
        const Int middle = (low + high) / 2;
        if (boxes[middle].first_block <= block)
            low = middle;
        else
            high = middle;
    }
    return low;
}

extern "C" __global__ void run_boxes(const Int *table, Int count) {
    const Int number = box_of_block((const Box *)table, count, blockIdx.x);
    const Box &box = ((const Box *)table)[number];
    Int cell = ((Int)blockIdx.x - box.first_block) * blockDim.x + threadIdx.x, turn = 0;
    if (cell >= box.cells * box.along.length) return;
    Int to = box.to, from = box.from;
    if (box.rows) {
        cell = divide(turn = cell, box.cells);
        const Int row = table[box.rows + turn];
        to += (box.lists_target ? row : turn) * box.along.to;
        from += (box.lists_target ? turn : row) * box.along.from;
    }
    walk((const Loop *)(table + box.loops), box.spread, cell, to, from);
    switch (box.operation * 32 + box.cell_bytes) {
    case COPY * 32 + 1: return copy<unsigned char>(to, from);
    case COPY * 32 + 2: return copy<unsigned short>(to, from);
    case COPY * 32 + 4: return copy<unsigned>(to, from);
    case COPY * 32 + 8: return copy<Int>(to, from);
    case COPY * 32 + 16: return copy<Wide>(to, from);
    case ADD_INTEGERS * 32 + 1: return add<unsigned char>(table, number, turn, to, from);
    case ADD_INTEGERS * 32 + 2: return add<unsigned short>(table, number, turn, to, from);
    case ADD_INTEGERS * 32 + 4: return add<unsigned>(table, number, turn, to, from);
    case ADD_INTEGERS * 32 + 8: return add<unsigned long long>(table, number, turn, to, from);
    case ADD_FLOATS * 32 + 2: return add<Half>(table, number, turn, to, from);
    case ADD_FLOATS * 32 + 4: return add<float>(table, number, turn, to, from);
    case ADD_FLOATS * 32 + 8: return add<double>(table, number, turn, to, from);
    }
}
