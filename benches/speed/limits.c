// The ceilings of inference on a CPU, printed as a JSON object: the bytes a second that it reads,
// and the multiply-adds a second of each instruction set that it has. limits.py builds and runs it.
//
//     cc -O2 -fopenmp limits.c -o limits && OMP_NUM_THREADS=2 ./limits MODEL.gguf
//
// Each figure is the best of several runs, because a disturbance can only slow a run down.
#include <fcntl.h>
#include <omp.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>

enum { RUNS = 3, LINE = 64, NEAR_AHEAD = 1024, FAR_AHEAD = 8192, MOST_STREAMS = 8 };
static const size_t MOST_BYTES = (size_t)1 << 30;  // more than any cache holds

// Each thread reads its share as several interleaved streams: one may leave the prefetchers idle.
// It prefetches into the first-level cache, or from `far` into the second.
static double read_once(const char *data, size_t size, size_t streams, int far) {
    size_t read = 0;
    double start = omp_get_wtime();
#pragma omp parallel reduction(+ : read)
    {
        size_t length = size / (size_t)omp_get_num_threads() / streams / LINE * LINE;
        const char *mine = data + length * streams * (size_t)omp_get_thread_num();
        for (size_t at = 0; at < length; at += LINE) {
            for (size_t stream = 0; stream < streams; stream++) {
                const char *line = mine + stream * length + at;
                if (far) {
                    __builtin_prefetch(line + FAR_AHEAD, 0, 2);
                } else {
                    __builtin_prefetch(line + NEAR_AHEAD);
                }
                (void)*(const volatile char *)line;
            }
        }
        read = length * streams;
    }
    return (double)read / (omp_get_wtime() - start);
}

static double bytes_a_second(const char *data, size_t size) {
    double best = 0;
    for (size_t streams = 1; streams <= MOST_STREAMS; streams *= 2) {
        for (int run = 0; run < 2 * RUNS; run++) {
            double rate = read_once(data, size, streams, run % 2);
            if (rate > best) best = rate;
        }
    }
    return best;
}

#ifdef __x86_64__
// Twelve independent sums hide the latency of two multipliers. They are in registers 0 to 11, the
// operand is in 12, and 13 is for products.
enum { SUMS = 12, ROUNDS = 10000000 };

#define EACH_SUM(step) ".irp sum, 0,1,2,3,4,5,6,7,8,9,10,11\n" step "\n.endr\n"
#define MULTIPLIER(name, step)                                                                  \
    static void name(void) {                                                                    \
        long rounds = ROUNDS;                                                                   \
        __asm__ volatile("vzeroall\n1:\n" EACH_SUM(step) "dec %0\njnz 1b\nvzeroupper"           \
                         : "+r"(rounds)                                                         \
                         :                                                                      \
                         : "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6",        \
                           "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", \
                           "xmm15");                                                            \
    }

MULTIPLIER(avx512_int8, "vpdpbusd %%zmm12, %%zmm12, %%zmm\\sum")
MULTIPLIER(avx512_float, "vfmadd231ps %%zmm12, %%zmm12, %%zmm\\sum")
MULTIPLIER(avx2_float, "vfmadd231ps %%ymm12, %%ymm12, %%ymm\\sum")
// Without VNNI the best is to add in 16 bits, which only weights of few bits allow for long.
MULTIPLIER(avx2_int8,
           "vpmaddubsw %%ymm12, %%ymm12, %%ymm13\n"
           "vpaddw %%ymm13, %%ymm\\sum, %%ymm\\sum")

static double multiply_adds_a_second(void (*multiplier)(void), int lanes) {
    double best = 0;
    for (int run = 0; run < RUNS; run++) {
        // A sum of each thread's own rate, since cores may differ in speed.
        double rate = 0;
#pragma omp parallel reduction(+ : rate)
        {
#pragma omp barrier
            double start = omp_get_wtime();
            multiplier();
            rate = (double)lanes * SUMS * ROUNDS / (omp_get_wtime() - start);
        }
        if (rate > best) best = rate;
    }
    return best;
}

static void print_set(const char *name, int vector_bytes, void (*int8)(void), void (*real)(void)) {
    printf(", \"%s\": {\"int8\": %.4g, \"float\": %.4g}", name,
           multiply_adds_a_second(int8, vector_bytes),
           multiply_adds_a_second(real, vector_bytes / (int)sizeof(float)));
}

static void print_multipliers(void) {
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        print_set("avx2", 32, avx2_int8, avx2_float);
    }
    if (__builtin_cpu_supports("avx512vnni")) print_set("avx512", 64, avx512_int8, avx512_float);
}
#else
static void print_multipliers(void) {}
#endif

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "Usage: %s MODEL.gguf\n", argv[0]);
        return 2;
    }
    struct stat file;
    int descriptor = open(argv[1], O_RDONLY);
    if (descriptor < 0 || fstat(descriptor, &file) != 0) {
        perror(argv[1]);
        return 1;
    }
    // The file is mapped as a worker maps it, and so has pages of the same size.
    size_t size = (size_t)file.st_size < MOST_BYTES ? (size_t)file.st_size : MOST_BYTES;
    const char *data = mmap(NULL, size, PROT_READ, MAP_SHARED | MAP_POPULATE, descriptor, 0);
    if (data == MAP_FAILED) {
        perror(argv[1]);
        return 1;
    }
    printf("{\"bytes\": %.4g", bytes_a_second(data, size));
    print_multipliers();
    puts("}");
    return 0;
}
