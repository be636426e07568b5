//! Seeded random tests: decoding inverts encoding, and nothing panics or overflows.

use tirx_hardware::shared_memory::{Atom, MatrixDescriptor};
use tirx_hardware::tcgen05::{Instruction, Selectors};
use tirx_hardware::tensor_map::{
    DataType, Fill, Im2Col, Interleave, L2Promotion, Swizzle, Tensor, TensorMap,
};
use tirx_hardware::wgmma::Wgmma;
use tirx_hardware::{Arch, Format, Kind};

const TRIALS: usize = 100_000;
const EDGES: &[i64] = &[
    i64::MIN,
    -16,
    -1,
    0,
    1,
    7,
    257,
    1 << 31,
    1 << 32,
    (1 << 40) - 32,
    i64::MAX - 31,
    i64::MAX,
];

/// A xorshift generator.
struct Random(u64);

impl Random {
    fn bits(&mut self) -> u64 {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        self.0
    }

    fn one_in(&mut self, count: u64) -> bool {
        self.bits() % count == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.bits() as usize % choices.len()]
    }

    /// One of the likely values, or now and then an extreme one.
    fn size(&mut self, likely: &[i64]) -> i64 {
        if self.one_in(16) {
            self.pick(EDGES)
        } else {
            self.pick(likely)
        }
    }

    /// About `count` sizes.
    fn sizes(&mut self, count: i64, likely: &[i64]) -> Vec<i64> {
        let count = if self.one_in(32) {
            self.pick(&[0, 6])
        } else {
            count.clamp(0, 6)
        };
        (0..count).map(|_| self.size(likely)).collect()
    }

    fn operand(&mut self, kind: Kind) -> Format {
        if self.one_in(16) {
            self.pick(Format::ALL)
        } else {
            self.pick(kind.operands()).0
        }
    }
}

#[test]
fn decoding_an_instruction_inverts_encoding_it() {
    let (mut random, mut kinds) = (Random(1), Vec::new());
    for _ in 0..TRIALS {
        let (kind, sparse) = (random.pick(Kind::ALL), random.one_in(2));
        let instruction = Instruction {
            d: random.pick(&[Format::F32, Format::F32, Format::F16, Format::S32]),
            a: random.operand(kind),
            b: random.operand(kind),
            scale: kind
                .is_block_scaled()
                .then(|| random.pick(&[Format::E8m0, Format::E4m3])),
            m: random.size(&[64, 128, 256]),
            n: random.size(&[8, 24, 48, 64, 160, 256]),
            k: random.size(&[kind.depth(sparse), 96]),
            trans_a: random.one_in(4),
            trans_b: random.one_in(4),
            cta_group: random.size(&[1, 2]),
            neg_a: random.one_in(4),
            neg_b: random.one_in(4),
            saturate: random.one_in(4),
            sparse,
        };
        let mut selector = || random.size(&[0, 0, 0, 0, 0, 1, 2, 3]);
        let selectors = Selectors {
            sfa_id: selector(),
            sfb_id: selector(),
            sparsity: selector(),
        };
        let on_target = instruction.check(random.pick(Arch::ALL));
        let _ = instruction.scaling(Some(random.size(&[16, 32])), selectors);
        assert!(on_target.is_err() || instruction.validate().is_ok());
        if let Ok(word) = instruction.encode(selectors) {
            let kind = instruction.validate().unwrap();
            assert_eq!(
                Instruction::decode(word, kind, instruction.cta_group),
                Ok((instruction, selectors))
            );
            kinds.push(kind);
        }
    }
    assert!(Kind::ALL.iter().all(|kind| kinds.contains(kind)));
}

#[test]
fn every_bit_of_an_instruction_word_counts() {
    let (mut random, mut decoded) = (Random(2), 0);
    for _ in 0..TRIALS {
        // Few bits are set, or hardly any word would be legal.
        let word = (random.bits() & random.bits() & random.bits()) as u32 | 0x0800_0000;
        let (kind, cta_group) = (random.pick(Kind::ALL), random.size(&[1, 2]));
        let Ok(meaning) = Instruction::decode(word, kind, cta_group) else {
            continue;
        };
        decoded += 1;
        for bit in 0..32 {
            assert_ne!(
                Instruction::decode(word ^ (1 << bit), kind, cta_group),
                Ok(meaning)
            );
        }
    }
    assert!(decoded > 100);
}

#[test]
fn decoding_a_matrix_descriptor_inverts_encoding_it() {
    let (mut random, mut encoded) = (Random(3), 0);
    let offsets = [0, 16, 1024, 40_960, (1 << 18) - 16];
    for _ in 0..TRIALS {
        let arch = random.pick(Arch::ALL);
        let descriptor = MatrixDescriptor {
            start_bytes: random.size(&offsets),
            leading_bytes: random.size(&offsets),
            stride_bytes: random.size(&offsets),
            swizzle: random.pick(Swizzle::ALL),
            base_offset: random.size(&[0, 0, 5]),
            leading_is_address: random.one_in(4),
        };
        if let Ok(word) = descriptor.encode(arch) {
            assert_eq!(MatrixDescriptor::decode(word, arch), Ok(descriptor));
            assert_ne!(
                MatrixDescriptor::decode(word ^ (1 << (random.bits() % 64)), arch),
                Ok(descriptor)
            );
            encoded += 1;
        }
    }
    assert!(encoded > 100);
}

#[test]
fn tma_can_fill_every_chosen_atom() {
    let mut random = Random(4);
    for _ in 0..TRIALS / 10 {
        let row_bytes = random.size(&[16, 48, 96, 192, 256]);
        let Ok(atom) = Atom::choose(random.pick(Format::ALL), row_bytes, random.one_in(2)) else {
            continue;
        };
        assert_eq!(row_bytes % atom.span_bytes(), 0);
        let map = TensorMap {
            data_type: DataType::U8,
            rank: 1,
            interleave: Interleave::None,
            swizzle: atom.swizzle(),
            l2_promotion: L2Promotion::None,
            fill: Fill::Zero,
        };
        let tensor = Tensor {
            address: 0,
            dims: &[256],
            strides: &[],
            element_strides: &[1],
        };
        assert_eq!(map.validate_tiled(&tensor, &[atom.span_bytes()]), Ok(()));
        let descriptor = MatrixDescriptor::of_panels(atom, 8 * atom.period_bytes(), 0).unwrap();
        assert!(descriptor.encode(Arch::Sm100a).is_ok());
        let _ = MatrixDescriptor::of_panels(atom, random.pick(EDGES), random.pick(EDGES));
    }
}

#[test]
fn no_wgmma_panics() {
    let (mut random, mut legal) = (Random(5), 0);
    for _ in 0..TRIALS / 10 {
        let kind = random.pick(Kind::ALL);
        let wgmma = Wgmma {
            d: random.pick(Format::ALL),
            a: random.operand(kind),
            b: random.operand(kind),
            n: random.size(&[8, 40, 256]),
            trans_a: random.one_in(4),
            trans_b: random.one_in(4),
            sparse: random.one_in(2),
        };
        if let Ok(depth) = wgmma.validate() {
            assert_eq!(depth * wgmma.a.bits(), if wgmma.sparse { 512 } else { 256 });
            legal += 1;
        }
    }
    assert!(legal > 100);
}

#[test]
fn no_tensor_map_panics() {
    let (mut random, mut tiled, mut gathered) = (Random(6), 0, 0);
    for _ in 0..TRIALS {
        let rank = random.size(&[1, 2, 3, 4, 5]);
        let map = TensorMap {
            data_type: random.pick(DataType::ALL),
            rank,
            interleave: random.pick(Interleave::ALL),
            swizzle: random.pick(Swizzle::ALL),
            l2_promotion: random.pick(L2Promotion::ALL),
            fill: random.pick(Fill::ALL),
        };
        let tensor = Tensor {
            address: random.size(&[4096]),
            dims: &random.sizes(rank, &[128, 1 << 32]),
            strides: &random.sizes(rank.saturating_sub(1), &[256, (1 << 40) - 32]),
            element_strides: &random.sizes(rank, &[1, 8]),
        };
        let im2col = Im2Col {
            lower_corner: &random.sizes(rank.saturating_sub(2), &[-1, 0]),
            upper_corner: &random.sizes(rank.saturating_sub(2), &[-1, 0]),
            channels_per_pixel: random.size(&[16, 128]),
            pixels_per_column: random.size(&[1, 1024]),
        };
        if map
            .validate_tiled(&tensor, &random.sizes(rank, &[1, 16, 128, 256]))
            .is_ok()
        {
            assert!(map.footprint_bytes(&tensor) > 0);
            tiled += 1;
        }
        gathered += usize::from(map.validate_im2col(&tensor, &im2col).is_ok());
    }
    assert!(tiled > 100 && gathered > 100);
}
