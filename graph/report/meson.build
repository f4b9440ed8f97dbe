layer_sources += files('memory_usage.cc', 'plan_svg.cc', 'report.cc', 'transfer_report.cc')
