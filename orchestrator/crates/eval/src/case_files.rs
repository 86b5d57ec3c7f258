//! The files that some contests have a program read and write in place of its standard streams.

use flashpan_runtime::{CellPurpose, CellRun, Cells, RuntimeError};
use flashpan_types::policy::RunSpec;

/// `CaseFiles` names the files in the workspace that hold a case's input and its output.
///
/// A problem's text does not always mention them, so the standard streams work as well.
#[derive(Debug, Default)]
pub struct CaseFiles {
    pub input: Option<String>,
    pub output: Option<String>,
}

impl CaseFiles {
    /// Says whether the standard streams are the only way in and out.
    pub fn are_unused(&self) -> bool {
        self.input.is_none() && self.output.is_none()
    }

    /// Runs a compiled program on one input. If it writes to the output file, that becomes its standard output.
    pub async fn run(
        &self,
        cells: &mut Cells,
        program: &RunSpec,
        input: &[u8],
    ) -> Result<CellRun, RuntimeError> {
        if self.are_unused() {
            return cells.run(CellPurpose::Program, program, input).await;
        }
        // A program whose compiler has left a file of that name must fail, and not go unscored.
        let is_free = |name: &&String| !program.files().keys().any(|path| path.as_str() == *name);
        let files = self.input.iter().filter(is_free).map(|name| (name.clone(), input.into())).collect();
        let program = program.clone().with_files(files)?.with_collect_patterns(self.output.as_slice())?;
        let mut run = cells.run(CellPurpose::Program, &program, input).await?;
        if let Some((_, written)) = run.files.pop().filter(|(_, written)| !written.is_empty()) {
            run.stdout = written;
        }
        Ok(run)
    }
}
