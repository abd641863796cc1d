// A 3x3 filter on a stream of 8-bit pixels, one each clock, with no padding.
// Sums are shifted right with ties rounded up, and saturate to 10 signed bits.
module convolver #(parameter WIDTH = 16, SHIFT = 4) (
    input clock,
    input pixel_valid,
    input [7:0] pixel,
    input [71:0] taps,  // nine signed bytes, the top left one lowest
    output reg result_valid = 0,
    output reg signed [9:0] result
);
    reg [8 * (2 * WIDTH + 2) - 1:0] earlier;  // two lines and two pixels, the newest lowest
    wire [8 * (2 * WIDTH + 3) - 1:0] pixels = {earlier, pixel};
    integer row = 0, column = 0, tap;
    reg signed [19:0] sum, scaled;

    always @(posedge clock) begin
        sum = 0;
        for (tap = 0; tap < 9; tap = tap + 1)
            sum = sum + $signed(taps[8 * tap +: 8])
                * $signed({1'b0, pixels[8 * ((2 - tap / 3) * WIDTH + 2 - tap % 3) +: 8]});
        scaled = (sum + (1 << (SHIFT - 1))) >>> SHIFT;
        result <= scaled > 511 ? 511 : scaled < -512 ? -512 : scaled;
        result_valid <= pixel_valid && row >= 2 && column >= 2;
        if (pixel_valid) begin
            earlier <= pixels;
            column <= column == WIDTH - 1 ? 0 : column + 1;
            row <= row + (column == WIDTH - 1);
        end
    end
endmodule
