//! Turns a parameter's saved state into the storage that this optimizer has.

use super::buffer::{Buffer, Elements, State, Values};
use crate::Result;
use crate::cpu::codec::blocks::{self, Code};
use crate::cpu::codec::{Noise, Stream, rounding};
use crate::options::Dtype;
use crate::state::{self, BLOCK, Entry, MASTER, MOMENTS, Moment, REMAINDER};
use crate::tensor::Element;

/// The entries of `schema` that the saved ones give, whose shapes must have been checked. Only the
/// weight turns a remainder into a master, so that stays until [`master`] is called in a step.
pub(super) fn convert<'a>(
    schema: &[Entry],
    saved: impl Fn(&str) -> Option<Elements<'a>>,
) -> Result<State> {
    let mut state = State::new();
    for entry in schema {
        let moment = MOMENTS.iter().find(|it| [it.name, it.codes].contains(&entry.name));
        let buffer = match (saved(entry.name), moment) {
            (Some(same), _) => Buffer::new(entry, |at| same.get(at))?,
            (None, Some(moment)) => {
                state.extend(convert_moment(moment, entry, &saved)?);
                continue;
            }
            (None, None) => match (entry.name, saved(MASTER), saved(REMAINDER)) {
                (REMAINDER, Some(master), _) => Buffer::new(entry, |at| remainder(master.get(at)))?,
                (MASTER, _, Some(kept)) => {
                    let entry = Entry { dtype: Dtype::Int16, ..entry.clone() };
                    state.insert(REMAINDER, Buffer::new(&entry, |at| kept.get(at))?);
                    continue;
                }
                _ => continue,
            },
        };
        state.insert(entry.name, buffer);
    }
    Ok(state)
}

/// How far a master lies from the parameter that it was rounded into.
fn remainder(master: f64) -> f64 {
    let master = master as f32;
    let rounded: f32 = master.cast::<half::bf16>().cast();
    f64::from(master.to_bits()) - f64::from(rounded.to_bits())
}

/// The master weight of a bfloat16 parameter that has a remainder.
pub(super) fn master(entry: &Entry, weight: &Buffer, remainder: &Buffer) -> Result<Buffer> {
    let (weight, remainder) = (weight.elements(), remainder.elements());
    Buffer::new(entry, |at| {
        let (high, mut value) = ((weight.get(at) as f32).cast(), [0.0]);
        // A tie would round to the even neighbour, and then pass for a write by the user.
        rounding::join(&[high], &[(remainder.get(at) as i16).max(-i16::MAX)], &mut value);
        value[0].into()
    })
}

/// From codes to a floating-point type, or the other way.
fn convert_moment<'a>(
    moment: &Moment,
    entry: &Entry,
    saved: impl Fn(&str) -> Option<Elements<'a>>,
) -> Result<State> {
    let shape @ [_, blocks] = state::scales_shape(&entry.shape);
    let length = state::block_rows(&entry.shape)[1];
    if let Some((codes, scales)) = saved(moment.codes).zip(saved(moment.scales)) {
        let decode = |at: usize| {
            let (code, scale) =
                (codes.get(at), scales.get(at / length * blocks + at % length / BLOCK));
            match moment.code_dtype {
                Dtype::Int8 => blocks::value_of(code as i8, scale as f32).into(),
                _ => blocks::value_of(code as u8, scale as f32).into(),
            }
        };
        return Ok([(entry.name, Buffer::new(entry, decode)?)].into());
    }
    let Some(values) = saved(moment.name) else { return Ok(State::new()) };
    let scales = Entry { shape: shape[..].into(), dtype: Dtype::Float32, ..entry.clone() };
    let (mut codes, mut scales) = (Buffer::new(entry, |_| 0.0)?, Buffer::new(&scales, |_| 0.0)?);
    match (&mut codes.values, &mut scales.values) {
        (Values::I8(codes), Values::F32(scales)) => encode(values, length, codes, scales),
        (Values::U8(codes), Values::F32(scales)) => encode(values, length, codes, scales),
        _ => unreachable!("a moment that was not saved under its name has codes"),
    }
    Ok([(moment.codes, codes), (moment.scales, scales)].into())
}

fn encode<C: Code>(saved: Elements<'_>, row_length: usize, codes: &mut [C], scales: &mut [f32]) {
    let (mut position, mut values) = (0, [0.0; BLOCK]);
    let blocks = codes.chunks_mut(row_length).flat_map(|row| row.chunks_mut(BLOCK));
    for (codes, scale) in blocks.zip(scales.chunks_mut(1)) {
        let values = &mut values[..codes.len()];
        values.iter_mut().zip(position..).for_each(|(value, at)| *value = saved.get(at) as f32);
        blocks::encode(values, Noise::new(0, Stream::Weight).skip(position), codes, scale);
        position += codes.len();
    }
}
