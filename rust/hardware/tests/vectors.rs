//! Every row of the vectors in `tests/backend/vectors`.

use serde_json::Value;
use tirx_hardware::tcgen05::{Instruction, Selectors, parse_scale};
use tirx_hardware::tensor_map::{
    DataType, Fill, Im2Col, Interleave, L2Promotion, Swizzle, Tensor, TensorMap,
};
use tirx_hardware::{Format, Result};

struct Row(Value);

impl Row {
    fn int(&self, key: &str) -> i64 {
        self.0[key].as_i64().unwrap()
    }

    fn ints(&self, key: &str) -> Vec<i64> {
        serde_json::from_value(self.0[key].clone()).unwrap()
    }

    fn text(&self, key: &str) -> &str {
        self.0[key].as_str().unwrap()
    }

    fn flag(&self, key: &str) -> bool {
        self.0[key] == true
    }
}

fn rows(name: &str, count: usize) -> Vec<Row> {
    let path = format!(
        "{}/../../tests/backend/vectors/{name}.jsonl",
        env!("CARGO_MANIFEST_DIR")
    );
    let text = std::fs::read_to_string(path).unwrap();
    assert_eq!(text.lines().count(), count);
    text.lines()
        .map(|line| Row(serde_json::from_str(line).unwrap()))
        .collect()
}

fn instruction(row: &Row) -> Result<Instruction> {
    let scale = row
        .flag("block_scaled")
        .then(|| parse_scale(row.text("sfa_dtype"), row.text("sfb_dtype")));
    Ok(Instruction {
        d: Format::parse("d_dtype", row.text("d_dtype"))?,
        a: Format::parse_operand("a_dtype", row.text("a_dtype"))?,
        b: Format::parse_operand("b_dtype", row.text("b_dtype"))?,
        scale: scale.transpose()?,
        m: row.int("M"),
        n: row.int("N"),
        k: row.int("K"),
        trans_a: row.flag("trans_a"),
        trans_b: row.flag("trans_b"),
        cta_group: row.int("n_cta_groups"),
        neg_a: row.flag("neg_a"),
        neg_b: row.flag("neg_b"),
        saturate: row.flag("sat_d"),
        sparse: row.flag("is_sparse"),
    })
}

fn validate_map(row: &Row) -> Result<()> {
    let tensor = Tensor {
        address: 4096 + row.int("address_offset"),
        dims: &row.ints("dims"),
        strides: &row.ints("strides"),
        element_strides: &row.ints("element_strides"),
    };
    let map = TensorMap {
        data_type: DataType::from_number(row.int("data_type"))?,
        rank: tensor.dims.len() as i64,
        interleave: Interleave::from_number(row.int("interleave"))?,
        swizzle: Swizzle::from_number(row.int("swizzle"))?,
        l2_promotion: L2Promotion::from_number(row.int("l2_promotion"))?,
        fill: Fill::from_number(row.int("oob_fill"))?,
    };
    if row.text("mode") == "tiled" {
        return map.validate_tiled(&tensor, &row.ints("box"));
    }
    let im2col = Im2Col {
        lower_corner: &row.ints("lower_corner"),
        upper_corner: &row.ints("upper_corner"),
        channels_per_pixel: row.int("channels_per_pixel"),
        pixels_per_column: row.int("pixels_per_column"),
    };
    map.validate_im2col(&tensor, &im2col)
}

#[test]
fn legal_instructions_encode_and_decode() {
    for row in rows("instr_legal", 1586) {
        let (instruction, selectors) = (instruction(&row).unwrap(), Selectors::default());
        let word = row.int("expect") as u32;
        assert_eq!(instruction.encode(selectors), Ok(word), "{}", row.0);
        let decoded =
            Instruction::decode(word, instruction.validate().unwrap(), instruction.cta_group);
        assert_eq!(decoded, Ok((instruction, selectors)));
    }
}

#[test]
fn illegal_instructions_are_refused_by_field() {
    for row in rows("instr_illegal", 194) {
        let violation = instruction(&row)
            .and_then(|instruction| instruction.validate())
            .expect_err(row.text("why"));
        assert!(
            violation
                .seen
                .contains(&format!("{} = ", row.text("field"))),
            "{violation} for {}",
            row.0
        );
    }
}

#[test]
fn tensor_maps_get_the_drivers_verdict() {
    for row in rows("tensor_maps", 1500) {
        let verdict = validate_map(&row);
        assert_eq!(
            verdict.is_ok(),
            row.flag("accepted"),
            "{verdict:?} for {}",
            row.0
        );
    }
}
