/* fields.py for compiled code, on a little-endian machine. The caller checks that an offset is within `data`. */
#include "primitives.h"

#define IN_FIELD(name, type)                                        \
    static inline type name(PyObject *data, Py_ssize_t at) {        \
        type value;                                                 \
        memcpy(&value, PyBytes_AS_STRING(data) + at, sizeof value); \
        return value;                                               \
    }
IN_FIELD(in_u8, uint8_t)
IN_FIELD(in_u16, uint16_t)
IN_FIELD(in_u32, uint32_t)
IN_FIELD(in_u64, uint64_t)
IN_FIELD(in_i64, int64_t)
IN_FIELD(in_f64, double)

static inline int in_is_whole(PyObject *data, Py_ssize_t at, Py_ssize_t end) {
    uint32_t crc = 0xFFFFFFFFu;
    if (!in_crc_table[0][1]) in_make_crc_table();
    for (; end - at >= 8; at += 8) {
        uint64_t word = in_u64(data, at) ^ crc;
        crc = in_crc_table[7][word & 255] ^ in_crc_table[6][word >> 8 & 255] ^ in_crc_table[5][word >> 16 & 255] ^
              in_crc_table[4][word >> 24 & 255] ^ in_crc_table[3][word >> 32 & 255] ^
              in_crc_table[2][word >> 40 & 255] ^ in_crc_table[1][word >> 48 & 255] ^ in_crc_table[0][word >> 56];
    }
    for (; at < end; at++) crc = crc >> 8 ^ in_crc_table[0][(crc ^ in_u8(data, at)) & 255];
    return ~crc == 0x2144DF1Cu; /* The CRC-32 of any bytes followed by their own. */
}

static inline int in_holds(PyObject *data, Py_ssize_t at, Py_ssize_t size, PyObject *text) {
    return PyBytes_GET_SIZE(text) == size && !memcmp(PyBytes_AS_STRING(data) + at, PyBytes_AS_STRING(text), size);
}

/* A double's exponent and the first seven bits of its fraction. */
static inline Py_ssize_t in_bucket_of(double value) {
    uint64_t bits;
    if (!(value >= 1.0 / (1 << 24))) return 0;
    memcpy(&bits, &value, 8);
    bits = 1 + (bits >> 45) - ((1023 - 24) << 7);
    return bits < 80 * 128 ? (Py_ssize_t)bits : 80 * 128;
}
