//! Problems with inputs and expected outputs: verl's and LiveCodeBench's.

use std::borrow::Cow;
use std::io::Read;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use flashpan_types::policy::InvalidRequest;
use serde::Deserialize;

use super::{Format, Problem};
use crate::compare::Rule;
use crate::suite::Case;
use crate::{RequestedJudge, Row, Suite, invalid, json};

const MAX_UNPACKED: u64 = 1 << 30;

#[derive(Deserialize)]
struct Test {
    input: String,
    output: String,
}

fn items<'a>(row: &'a Row, name: &str) -> Result<Vec<&'a str>, InvalidRequest> {
    let list = row.raw(name).filter(|text| text.starts_with('['));
    list.map(json::parts)
        .ok_or_else(|| invalid(format!("`{name}` must be an array with one item for each test")))
}

/// Some datasets have a list where others have text: of lines, or for a function of its arguments.
fn text(item: &str, is_call: bool) -> Result<String, InvalidRequest> {
    let plain = |item: &str| json::read::<String>(item).unwrap_or_else(|_| item.into());
    Ok(match item.as_bytes().first() {
        Some(b'[') if is_call => json::parts(item).join("\n"),
        Some(b'[') => json::parts(item).into_iter().map(plain).collect::<Vec<_>>().join("\n"),
        _ if item == "null" => String::new(),
        _ => plain(item),
    })
}

fn tests_of(row: &Row) -> Result<Cow<'_, Row>, InvalidRequest> {
    let inner = match row.object("reward_model")? {
        Some(model) => model.object("ground_truth")?,
        None => row.object("input_output")?,
    };
    Ok(inner.map_or(Cow::Borrowed(row), Cow::Owned))
}

/// The cases, and the function to call if there is one.
fn paired(row: &Row) -> Result<(Vec<Case>, Option<String>), InvalidRequest> {
    let function: Option<String> = row.get("fn_name")?.filter(|name: &String| !name.is_empty());
    let (inputs, outputs) = (items(row, "inputs")?, items(row, "outputs")?);
    let asserts: Vec<String> = row.get("assert_case")?.unwrap_or_else(|| vec![String::new(); inputs.len()]);
    if inputs.len() != outputs.len() || inputs.len() != asserts.len() {
        return Err(invalid(
            "`inputs`, `outputs` and any `assert_case` differ in length; give each test one of each",
        ));
    }
    let case = |((input, output), tests): ((&str, &str), String)| {
        let expected = match output {
            "null" => None,
            value if function.is_some() && !value.starts_with('"') => Some(value.into()),
            _ => Some(text(output, false)?),
        };
        Ok(Case {
            stdin: text(input, function.is_some())?,
            expected,
            tests: (!tests.is_empty()).then(|| format!("\n\n{tests}")),
        })
    };
    Ok((
        inputs.into_iter().zip(outputs).zip(asserts).map(case).collect::<Result<_, InvalidRequest>>()?,
        function,
    ))
}

pub fn verl(row: &Row, judge: &RequestedJudge) -> Result<Problem, InvalidRequest> {
    let row = tests_of(row)?;
    let (cases, function) = paired(&row)?;
    // The spacing of a value that is not given as text is only that of the file.
    let is_text = |output: &&str| output.starts_with('"') || *output == "null";
    let has_values = function.is_some() && !items(&row, "outputs")?.iter().any(is_text);
    let rule = if has_values { Rule::Value } else { Rule::Verl };
    let problem = Problem::new(Format::Verl, 10.0, Suite::new(cases, rule, false)?.with(judge)?);
    Ok(Problem { function, ..problem })
}

pub fn livecodebench(row: &Row, judge: &RequestedJudge) -> Result<Problem, InvalidRequest> {
    let (cases, function) = if row.has("public_test_cases") || row.has("private_test_cases") {
        let tests =
            [packed(row, "public_test_cases")?, packed(row, "private_test_cases")?].into_iter().flatten();
        let cases = tests.map(|test| Case { stdin: test.input, expected: Some(test.output), tests: None });
        (cases.collect(), row.object("metadata")?.unwrap_or_default().get("func_name")?)
    } else {
        paired(&*tests_of(row)?)?
    };
    let rule = if function.is_some() { Rule::Value } else { Rule::LiveCodeBench };
    let problem = Problem::new(Format::Livecodebench, 6.0, Suite::new(cases, rule, true)?.with(judge)?);
    Ok(Problem { language: Some("python".into()), function, ..problem })
}

/// An array, a string of JSON, or that string pickled, compressed and in base64.
fn packed(row: &Row, name: &str) -> Result<Vec<Test>, InvalidRequest> {
    if row.raw(name).is_none_or(|raw| !raw.starts_with('"')) {
        return row.get(name).map(Option::unwrap_or_default);
    }
    let mut text = row.text(name)?;
    if !text.trim_start().starts_with('[') {
        let problem =
            "is neither JSON nor a pickled string of up to 1 GiB, in zlib and base64; export it afresh";
        text = unpack(&text).ok_or_else(|| invalid(format!("`{name}` {problem}")))?;
    }
    json::read(&text).map_err(|error| invalid(format!("in `{name}`: {}", json::complaint(&error))))
}

/// A pickle can run code, so this reads the one shape that holds a lone string, and nothing else.
fn unpack(text: &str) -> Option<String> {
    let mut pickle = Vec::new();
    flate2::read::ZlibDecoder::new(&STANDARD.decode(text.trim()).ok()?[..])
        .take(MAX_UNPACKED)
        .read_to_end(&mut pickle)
        .ok()?;
    let mut rest = pickle.strip_prefix(b"\x80")?.get(1..)?;
    if let Some(framed) = rest.strip_prefix(b"\x95") {
        rest = framed.get(8..)?;
    }
    let width = match rest.first()? {
        0x8c => 1,
        b'X' => 4,
        0x8d => 8,
        _ => return None,
    };
    let (length, rest) = rest[1..].split_at_checked(width)?;
    let length = length.iter().rev().fold(0, |length, &byte| length << 8 | usize::from(byte));
    String::from_utf8(rest.get(..length)?.into()).ok().filter(|_| rest.ends_with(b"."))
}
