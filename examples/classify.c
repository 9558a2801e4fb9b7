/* Reads a digit with the library that deploy.py writes. In its output folder:
 *   cc path/to/classify.c -I. -L. -llenet -Wl,-rpath,'$ORIGIN' -o classify && ./classify digit.raw */
#include <stdio.h>
#include "lenet.h"

int main(int argc, char **argv) {
    uint8_t image[28 * 28];
    float logits[10];
    FILE *file = argc == 2 ? fopen(argv[1], "rb") : NULL;
    if (!file || fread(image, sizeof image, 1, file) != 1)
        return fputs("error: give it a file of 28 x 28 bytes, such as digit.raw.\n", stderr), 1;
    const void *inputs[] = {image};
    void *outputs[] = {logits};
    const int64_t batch = 1;
    int status = lenet_run(inputs, outputs, &batch), best = 0;
    if (status != LENET_OK) return fprintf(stderr, "error: %s.\n", lenet_status_text(status)), 1;
    for (int digit = 1; digit < 10; digit++)
        if (logits[digit] > logits[best]) best = digit;
    printf("prediction: %d\n", best);
}
