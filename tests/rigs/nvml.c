/* A stand-in for NVIDIA's library, with two cards. The file $NVML_USERS has a line for each
   process on the first card. */
#include <stdio.h>
#include <stdlib.h>

typedef struct { unsigned pid; unsigned long long used; unsigned instance, compute; } Process;
typedef struct { unsigned long long total, free, used; } Memory;
enum { OK = 0, TOO_SMALL = 7 };

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **card) { *card = (char *)1 + index; return OK; }
int nvmlDeviceGetMemoryInfo(void *card, Memory *memory) { *memory = (Memory){100, 99, 1}; return OK; }

int nvmlDeviceGetUUID(void *card, char *text, unsigned size) {
    snprintf(text, size, card == (void *)1 ? "GPU-aaaa" : "GPU-bbbb");
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *card, unsigned *count, Process *found) {
    FILE *file = card == (void *)1 ? fopen(getenv("NVML_USERS"), "r") : NULL;
    unsigned room = *count, pid;
    for (*count = 0; file && fscanf(file, "%u", &pid) == 1; ++*count)
        if (*count < room) found[*count] = (Process){pid};
    if (file) fclose(file);
    return *count > room ? TOO_SMALL : OK;
}
