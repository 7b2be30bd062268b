/* A libcuda that lists the addresses in TEST_CUDA, twelve characters and a comma each. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int cuInit(unsigned flags) { return *getenv("TEST_CUDA") ? 0 : 100; }
int cuDeviceGetCount(int *count) { return *count = (strlen(getenv("TEST_CUDA")) + 1) / 13, 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetUuid(char *uuid, int device) { return memset(uuid, device + 1, 16), 0; }

int cuDeviceGetPCIBusId(char *out, int room, int device) {
    snprintf(out, room, "%.12s", getenv("TEST_CUDA") + 13 * device);
    return 0;
}
