/* Runs a model, forks, and runs it again in the child, which must have workers of its own and the same result. */

#include <dirent.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "model.h"

enum { ROWS = 200 };
static int64_t tokens[ROWS];
static float y[2][ROWS][96];

static int run(model_handle *handle, int turn) {
    int64_t sizes[] = {[MODEL_SIZE_n] = ROWS};
    model_buffer buffers[] = {[MODEL_INPUT_tokens] = {tokens, sizeof tokens}, [MODEL_OUTPUT_y] = {y[turn], sizeof *y}};
    return model_run(handle, sizes, buffers, NULL);
}

static int threads(void) {
    int count = -2;
    for (DIR *tasks = opendir("/proc/self/task"); readdir(tasks);) count++;
    return count;
}

int main(void) {
    model_handle *handle;
    int status;
    if (model_open("model.weights", 3, &handle) || run(handle, 0) || threads() != 3) return 1;
    if (!fork()) return run(handle, 1) || threads() != 3 || memcmp(y[0], y[1], sizeof *y);
    wait(&status);
    return status ? 2 : 0;
}
