/* An OpenCL driver that says where its devices are. Its contexts and queues do nothing.
 *
 * TEST_ICD lists the devices, separated by ";". Each is a list of answers, in decimal:
 *   khr=DOMAIN:BUS:DEVICE:FUNCTION  amd=BUS:DEVICE:FUNCTION  nv=BUS:SLOT[:DOMAIN]  uuid=HEX
 * The words "crash", "hang" and "chatter" make it misbehave.
 */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, DEVICE_NOT_FOUND = -1, INVALID_VALUE = -30, TYPE_GPU = 4, MOST = 32 };

typedef struct {
    void **dispatch;
    const char *answers;
} Object;

static void *dispatch[256];
static Object platform = {dispatch, ""}, devices[MOST];
static unsigned device_count;

static int reply(const void *value, size_t length, size_t room, void *out, size_t *written) {
    if (out && room < length) return INVALID_VALUE;
    if (out) memcpy(out, value, length);
    if (written) *written = length;
    return SUCCESS;
}
#define VALUE(v) reply(&(v), sizeof(v), room, out, written)
#define TEXT(s) reply(s, strlen(s) + 1, room, out, written)

static int numbers(const Object *device, const char *key, uint32_t *n) {
    const char *found = strstr(device->answers, key);
    return found ? sscanf(found + strlen(key), "%u:%u:%u:%u", n, n + 1, n + 2, n + 3) : 0;
}

static int platform_info(void *self, unsigned name, size_t room, void *out, size_t *written) {
    switch (name) {
    case 0x0900: return TEXT("FULL_PROFILE");
    case 0x0901: return TEXT("OpenCL 1.2 test");
    case 0x0902: return TEXT("Test platform");
    case 0x0903: return TEXT("topomap");
    case 0x0904: return TEXT("cl_khr_icd");
    case 0x0920: return TEXT("TEST");
    }
    return INVALID_VALUE;
}

static int device_ids(void *self, uint64_t type, unsigned room, Object **out, unsigned *count) {
    if (!(type & TYPE_GPU) || !device_count) return DEVICE_NOT_FOUND;
    for (unsigned i = 0; out && i < room && i < device_count; i++) out[i] = &devices[i];
    if (count) *count = device_count;
    return SUCCESS;
}

static int device_info(Object *self, unsigned name, size_t room, void *out, size_t *written) {
    uint32_t n[4];
    uint64_t type = TYPE_GPU;
    Object *owner = &platform;
    unsigned char bytes[24] = {1}; /* AMD's structure starts with its type: 1 is PCIe */
    const char *uuid = strstr(self->answers, "uuid=");
    switch (name) {
    case 0x1000: return VALUE(type);
    case 0x102B: return TEXT("Test GPU");
    case 0x102F: return TEXT("OpenCL 1.2 test");
    case 0x1031: return VALUE(owner);
    case 0x410F: return numbers(self, "khr=", n) == 4 ? VALUE(n) : INVALID_VALUE;
    case 0x4008 ... 0x400A:
        return numbers(self, "nv=", n) > (int)name - 0x4008 ? VALUE(n[name - 0x4008]) : INVALID_VALUE;
    case 0x4037:
        if (numbers(self, "amd=", n) != 3) break;
        for (int i = 0; i < 3; i++) bytes[21 + i] = n[i];
        return VALUE(bytes);
    case 0x106A:
        if (!uuid) break;
        for (int i = 0; i < 16; i++) sscanf(uuid + 5 + 2 * i, "%2hhx", &bytes[i]);
        return reply(bytes, 16, room, out, written);
    }
    return INVALID_VALUE;
}

typedef struct {
    void **dispatch;
    Object *device;
} Context;

static Context *create_context(void *properties, unsigned count, Object **chosen, void *notify,
                               void *data, int *status) {
    Context *context = malloc(sizeof *context);
    *context = (Context){dispatch, chosen[0]};
    if (status) *status = SUCCESS;
    return context;
}

static int context_info(Context *self, unsigned name, size_t room, void *out, size_t *written) {
    return name == 0x1081 ? VALUE(self->device) : INVALID_VALUE; /* CL_CONTEXT_DEVICES */
}

static Context *create_queue(Context *context, Object *device, uint64_t properties, int *status) {
    if (status) *status = SUCCESS;
    return context;
}

static int succeed(void) { return SUCCESS; }

static int platform_ids(unsigned room, Object **out, unsigned *count) {
    if (!dispatch[0]) {
        char *list = strdup(getenv("TEST_ICD") ? getenv("TEST_ICD") : "");
        if (strstr(list, "crash")) raise(SIGSEGV);
        while (strstr(list, "hang")) pause();
        if (strstr(list, "chatter")) puts("{ not JSON"), fflush(stdout);
        for (int i = 0; i < 256; i++) dispatch[i] = succeed;
        dispatch[1] = platform_info, dispatch[2] = device_ids, dispatch[3] = device_info;
        dispatch[4] = create_context, dispatch[8] = context_info, dispatch[9] = create_queue;
        for (char *entry = strtok(list, ";"); entry && device_count < MOST; entry = strtok(0, ";"))
            devices[device_count++] = (Object){dispatch, entry};
    }
    if (out && room) *out = &platform;
    if (count) *count = 1;
    return SUCCESS;
}

void *clGetExtensionFunctionAddress(const char *name) {
    if (!strcmp(name, "clIcdGetPlatformIDsKHR")) return platform_ids;
    return strcmp(name, "clGetPlatformInfo") ? NULL : platform_info;
}
