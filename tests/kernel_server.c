// Runs the kernels of a library in a process of its own, which may be another architecture's under qemu.
//
// A request on stdin is a kernel's name in 64 bytes, the number of arguments, and for each a kind and a value of 8 bytes.
// A tensor's value is its size, and its bytes follow. The reply is the status, and then each tensor's bytes.
// Every tensor ends at a page that cannot be read, so a kernel that goes beyond one crashes.
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { INTEGER, REAL, TENSOR };

// x86-64 and AArch64 on Linux pass integers and doubles apart, so one prototype serves every order of them.
#define SIX(x) x, x, x, x, x, x
#define FROM(i) integers[i], integers[i + 1], integers[i + 2], integers[i + 3], integers[i + 4], integers[i + 5]
typedef int Kernel(SIX(long), SIX(long), SIX(long), SIX(long), double, double);

int main(int count, char **arguments) {
    void *library = dlopen(arguments[1], RTLD_NOW);
    if (!library) return fputs(dlerror(), stderr);
    long page = sysconf(_SC_PAGESIZE), given;
    char name[64];
    while (fread(name, sizeof(name), 1, stdin) && fread(&given, 8, 1, stdin)) {
        long integers[24] = {0}, integer_count = 0, real_count = 0, tensor_count = 0;
        double reals[2] = {0};
        struct { char *pages, *data; long mapped, bytes; } tensors[24];
        for (long pair[2]; given-- && fread(pair, 8, 2, stdin);) {
            if (pair[0] == REAL) memcpy(reals + real_count++, pair + 1, 8);
            if (pair[0] == INTEGER) integers[integer_count++] = pair[1];
            if (pair[0] != TENSOR) continue;
            long usable = (pair[1] + page - 1) / page * page;
            char *pages = mmap(NULL, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *data = pages + usable - pair[1];
            if (mprotect(pages + usable, page, PROT_NONE) || !fread(data, pair[1], 1, stdin)) return 1;
            tensors[tensor_count++] = (__typeof__(tensors[0])){pages, data, usable + page, pair[1]};
            integers[integer_count++] = (long)data;
        }
        putchar(((Kernel *)dlsym(library, name))(FROM(0), FROM(6), FROM(12), FROM(18), reals[0], reals[1]));
        for (long i = 0; i < tensor_count; i++) fwrite(tensors[i].data, tensors[i].bytes, 1, stdout), munmap(tensors[i].pages, tensors[i].mapped);
        fflush(stdout);
    }
}
