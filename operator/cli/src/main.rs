//! The `kubectl-evenkeel` program.

fn main() -> std::process::ExitCode {
    kubectl_evenkeel::main()
}
