// Preloaded, it tells a program that its Arm CPU has the dot product, as a hypervisor may that has
// moved a guest to an older host.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <sys/auxv.h>

unsigned long getauxval(unsigned long type) {
    __typeof__(getauxval) *next = dlsym(RTLD_NEXT, "getauxval");
    return next(type) | (type == AT_HWCAP ? HWCAP_ASIMDDP : 0);
}
