"""The files that make a version's folder an MLflow model. An adapter's base model stays where it is."""

from pathlib import Path

from tunegate.champion.version import Report
from tunegate.methods import method

FILES = ("MLmodel", "code", "conda.yaml", "python_env.yaml", "requirements.txt", "registered_model_meta")


def write(folder: Path, report: Report) -> None:
    import mlflow.pyfunc  # slow to import, and only a run that trains needs it

    script = method(report.method).SCRIPT
    needed = ["mlflow", "torch", "transformers", *script.libraries, "accelerate"]
    needed += ["bitsandbytes"] * (report.training.quantization == "nf4")
    pins = [f"{name}=={report.libraries[name].partition('+')[0]}" for name in needed]
    code = script.path
    mlflow.pyfunc.save_model(str(folder), loader_module=code.stem, code_paths=[str(code)], pip_requirements=pins)
    for path in folder.iterdir():  # MLflow also copies in the lock files of a uv project in the working folder
        if path.name not in FILES:
            path.unlink()
