// Keeps a program's children under qemu-user, which does not follow exec. binfmt_misc would do the
// same, but takes root and changes the whole machine.
//
// It is preloaded into the emulated program, and built with QEMU as the emulator's name. The next
// emulator finds the CPU in $QEMU_CPU.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_WORDS = 64 };

static char program[PATH_MAX];
static __typeof__(execvp) *next_execvp;
static __typeof__(posix_spawnp) *next_spawnp;

// Now, because none of this is safe between fork and exec.
__attribute__((constructor)) static void prepare(void) {
    if (readlink("/proc/self/exe", program, sizeof program - 1) < 0) abort();
    next_execvp = dlsym(RTLD_NEXT, "execvp");
    next_spawnp = dlsym(RTLD_NEXT, "posix_spawnp");
    // The emulator itself could not load this.
    unsetenv("LD_PRELOAD");
}

// Whether `file` is this program. If so, `words` becomes the command that emulates it.
static int emulate(const char *file, char *const *arguments, char *words[MOST_WORDS]) {
    if (strcmp(file, "/proc/self/exe") != 0) return 0;
    words[0] = QEMU;
    words[1] = program;
    for (int i = 1; (words[i + 1] = arguments[i]); i++)
        if (i + 2 == MOST_WORDS) abort();
    return 1;
}

int execvp(const char *file, char *const arguments[]) {
    char *words[MOST_WORDS];
    if (emulate(file, arguments, words)) file = QEMU, arguments = words;
    return next_execvp(file, arguments);
}

int posix_spawnp(pid_t *child, const char *file, const posix_spawn_file_actions_t *actions,
                 const posix_spawnattr_t *attributes, char *const arguments[],
                 char *const environment[]) {
    char *words[MOST_WORDS];
    if (emulate(file, arguments, words)) file = QEMU, arguments = words;
    return next_spawnp(child, file, actions, attributes, arguments, environment);
}
