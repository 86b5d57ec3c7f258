//! Taking code out of a chat model's Markdown.

use std::sync::LazyLock;

use regex::Regex;

struct Block<'a> {
    tag: &'a str,
    code: String,
}

/// A fence that opens a block, with its tag. Models also put one at the end of a sentence, or after an XML tag.
static OPENING: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^([ \t]*)(`{3,}|~{3,})[ \t]*([^`\s]*)[^`]*$|()(`{3,})([\w+#]+)\s*$")
        .expect("the pattern is fixed")
});

/// What comes before the fence, if this line closes the block.
fn closing<'a>(line: &'a str, fence: &str) -> Option<&'a str> {
    let (before, after) = line.split_once(fence)?;
    let after = after.trim_start_matches(['`', '~']).trim();
    (after.is_empty() || after.starts_with("</")).then_some(before)
}

fn blocks(text: &str) -> Vec<Block<'_>> {
    let (mut blocks, mut open) = (Vec::<Block>::new(), None);
    for line in text.split_inclusive('\n') {
        if let (Some((fence, indent)), Some(block)) = (open, blocks.last_mut()) {
            let line = line.strip_prefix(indent).unwrap_or(line);
            match closing(line, fence) {
                Some(last) if last.trim().is_empty() => open = None,
                Some(last) => (block.code, open) = (format!("{}{last}\n", block.code), None),
                None => block.code += line,
            }
        } else if let Some((_, [indent, fence, tag])) = OPENING.captures(line).map(|found| found.extract()) {
            open = Some((fence, indent));
            blocks.push(Block { tag, code: String::new() });
        }
    }
    blocks
}

/// The code before the first fence, if the prompt opened the block and so that fence closes it.
fn already_open(answer: &str) -> Option<&str> {
    let (code, rest) = answer.split_once("```")?;
    let first = code.lines().find(|line| !line.trim().is_empty())?;
    let is_code = ["  ", "\t", "def ", "class ", "import ", "from ", "#include", "@"]
        .iter()
        .any(|start| first.starts_with(start));
    (is_code && rest.lines().next().is_none_or(|tag| tag.trim().is_empty())).then_some(code)
}

/// Of the blocks in the language, or else the untagged ones: the last that has the first of `signs` that any has,
/// or else the last.
///
/// A model's last block is often an example of use, which a sign tells from the answer.
pub fn extract(text: &str, is_language: impl Fn(&str) -> bool, signs: &[String]) -> Option<String> {
    let answer = text.rsplit_once("</think>").map_or(text, |(_, answer)| answer);
    if let Some(code) = already_open(answer) {
        return Some(code.into());
    }
    let blocks = blocks(answer);
    let tagged: Vec<_> = blocks.iter().filter(|block| is_language(block.tag)).collect();
    let likely =
        if tagged.is_empty() { blocks.iter().filter(|block| block.tag.is_empty()).collect() } else { tagged };
    let signed = signs.iter().find_map(|sign| likely.iter().rfind(|block| block.code.contains(sign)));
    // Untagged blocks after the first are mostly output.
    let chosen = signed.or(likely.iter().rfind(|block| !block.tag.is_empty())).or(likely.first()).copied();
    chosen.or(blocks.first()).map(|block| block.code.clone())
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_answer_is_found_among_the_prose() {
        for (text, code) in [
            ("def f(): pass", None),
            ("Here:\n```python\ndef f(): 1\n```\nUse:\n```python\nf()\n```", Some("def f(): 1\n")),
            ("```python\nx\n```\n```bash\nrun\n```\n```python\ny\n```", Some("y\n")),
            ("```\nx\n```\nprints\n```\n1\n```", Some("x\n")),
            ("<think>\n```python\ndef f(): 0\n```\n</think>\n```python\r\ny\r\n```\r\n", Some("y\r\n")),
            ("1. Do:\n   ```python\n   if x:\n       y\n   ```", Some("if x:\n    y\n")),
            ("````python\ns = `\n```\n`\n````", Some("s = `\n```\n`\n")),
            ("```python\ndef g(): 1\n```\n```python\ng()\n```", Some("def g(): 1\n")),
            ("Here it is: ```python\nx\n```", Some("x\n")),
            ("<answer>```python\nx\n```</answer>", Some("x\n")),
            ("```python\nx\ny```\nDone.", Some("x\ny\n")),
            ("```python\nx = '```' + y\n```", Some("x = '```' + y\n")),
            ("\ndef f(): 1\n```\nUse:\n```python\nf()\n```", Some("\ndef f(): 1\n")),
            ("```python\ncut short", Some("cut short")),
            ("    return 1\n```\nDone.", Some("    return 1\n")),
        ] {
            assert_eq!(
                super::extract(text, |tag| tag == "python", &["def f(".into(), "def ".into()]).as_deref(),
                code,
                "{text:?}"
            );
        }
    }
}
