// Streams vectors/x.hex through the convolver, and writes what comes out to dut.hex.
module testbench;
    localparam WIDTH = 16, HEIGHT = 12;
    reg [7:0] x[0:WIDTH * HEIGHT - 1], w[0:8];
    reg clock = 0;
    integer cycle = 0, file;
    wire result_valid;
    wire [9:0] result;

    convolver #(.WIDTH(WIDTH)) dut (
        .clock(clock),
        .pixel_valid(cycle < WIDTH * HEIGHT),
        .pixel(x[cycle]),
        .taps({w[8], w[7], w[6], w[5], w[4], w[3], w[2], w[1], w[0]}),
        .result_valid(result_valid),
        .result(result)
    );

    initial begin
        $readmemh("vectors/x.hex", x);
        $readmemh("vectors/W.hex", w);
        file = $fopen("dut.hex");
        repeat (2 * (WIDTH * HEIGHT + 1)) #1 clock = !clock;
        $fclose(file);
    end

    always @(posedge clock) begin
        cycle <= cycle + 1;
        if (result_valid) $fdisplay(file, "%h", result);
    end
endmodule
