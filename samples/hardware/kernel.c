// An int8 convolution, channels last, on the vectors of layer.txt. It prints its output, a value a line.
#include <stdio.h>

#include "x.h"
#include "1.W.h"
#include "1.b.h"
#include "1.input_zero.h"
#include "1.multiplier.h"
#include "1.shift.h"
#include "1.output_zero.h"
#include "1.clamp.h"

enum { HEIGHT = 8, WIDTH = 8, CHANNELS = 3, FILTERS = 4, SIZE = 3, PAD = 1 };

static int32_t accumulate(int row, int column, int filter) {
    int32_t sum = convcli_1_b[filter];
    for (int i = 0; i < SIZE; i++) {
        for (int j = 0; j < SIZE; j++) {
            int y = row + i - PAD, x = column + j - PAD;
            if (y < 0 || y >= HEIGHT || x < 0 || x >= WIDTH) continue;  // Padding holds the zero point, so it adds 0.
            for (int c = 0; c < CHANNELS; c++) {
                int32_t cell = convcli_x[(y * WIDTH + x) * CHANNELS + c] - convcli_1_input_zero[0];
                sum += cell * convcli_1_W[((filter * SIZE + i) * SIZE + j) * CHANNELS + c];
            }
        }
    }
    return sum;
}

// The rule "double": to the high word with ties up, then a shift with ties away from zero.
static int32_t scale(int32_t sum, int32_t multiplier, int shift) {
    int left = shift > 0 ? shift : 0, right = shift > 0 ? 0 : -shift;
    int64_t high = ((int64_t)sum * (1 << left) * multiplier + (1 << 30)) >> 31;
    return (int32_t)((high + ((((int64_t)1 << right) - (high < 0)) >> 1)) >> right);
}

int main(void) {
    for (int position = 0; position < HEIGHT * WIDTH; position++) {
        for (int filter = 0; filter < FILTERS; filter++) {
            int32_t sum = accumulate(position / WIDTH, position % WIDTH, filter);
            int32_t value = scale(sum, convcli_1_multiplier[filter], convcli_1_shift[filter]) + convcli_1_output_zero[0];
            if (value < convcli_1_clamp[0]) value = convcli_1_clamp[0];
            if (value > convcli_1_clamp[1]) value = convcli_1_clamp[1];
            printf("%d\n", (int)value);
        }
    }
}
