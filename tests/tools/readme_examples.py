"""The README's two examples as one program, for the checks that link Plait from outside."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PRINTED = "1.0485 2.5314 0.98853\n"


def write_program(folder):
    snippet = re.search(r"```cpp\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    source = Path(folder, "readme.cc")
    source.write_text(f"""
        #include <iostream>
        #include "plait/plait.h"
        using plait::DType;
        int main() {{
          const plait::TensorMap inputs = {{
              {{"x", *plait::Tensor::Of<float>({{2, 2}}, {{3, 4, 1, 7}})}},
              {{"gamma", *plait::Tensor::Of<float>({{2}}, {{1, 1}})}}}};
          {snippet}
          const float* dgamma = outputs.value().at("dgamma").data<float>();
          const auto file = plait::LoadGraph("{ROOT}/examples/contrastive.json").value();
          const plait::Tensor loss = Compile(file).value().Run({{}}).value().at("loss");
          std::cout.precision(5);
          std::cout << dgamma[0] << ' ' << dgamma[1] << ' ' << *loss.data<float>() << '\\n';
        }}""")
    return source
